"""Gemma 4: arguments with bare keys, and a token on each side of a string."""

from fastdeploy_mtp.chat.syntax.calls import NamedCall
from fastdeploy_mtp.chat.syntax.delimited_arguments import DelimitedArguments
from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

TOOL_FORMATS = [
    ToolFormat(
        opening="<|tool_call>",
        call=NamedCall("call:", "", DelimitedArguments('<|"|>')),
        closing="<tool_call|>",
        separator="<tool_call|><|tool_call>",
    )
]
REASONING_FORMAT = ReasoningFormat("<|channel>", "<channel|>", label="thought", is_interleaved=True)
