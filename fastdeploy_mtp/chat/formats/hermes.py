"""Hermes, Qwen2.5, Qwen3, SmolLM3 and ERNIE-4.5: a JSON object in a pair of tags for each call."""

from fastdeploy_mtp.chat.syntax.calls import JsonCall
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

HERMES = ToolFormat(
    opening="<tool_call>",
    call=JsonCall(),
    closing="</tool_call>",
    separator="\n</tool_call>\n<tool_call>\n",
    padding="\n",
)
TOOL_FORMATS = [HERMES]
