"""ERNIE-4.5-Thinking puts its answer in tags too. Its calls are Hermes'."""

from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat

REASONING_FORMAT = ReasoningFormat("<think>", "</think>", ("<response>", "</response>"))
