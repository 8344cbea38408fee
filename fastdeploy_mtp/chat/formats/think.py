"""The thoughts of Qwen3, SmolLM3, GLM and DeepSeek."""

from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat

REASONING_FORMAT = ReasoningFormat("<think>", "</think>")
