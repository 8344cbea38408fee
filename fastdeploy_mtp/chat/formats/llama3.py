"""Llama 3.1 to 3.3: the whole answer is one JSON object, sometimes after a tag."""

from fastdeploy_mtp.chat.syntax.calls import JsonCall
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

TOOL_FORMATS = [
    ToolFormat(
        opening="<|python_tag|>",
        call=JsonCall(arguments_key="parameters", is_unmarked=True),
        separator=None,
        unopened="at_start",
    )
]
