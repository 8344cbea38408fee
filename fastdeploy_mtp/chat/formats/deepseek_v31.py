"""DeepSeek-V3.1: the tags of V3 around a bare name and its arguments."""
# ruff: noqa: RUF001

from fastdeploy_mtp.chat.syntax.calls import JsonArguments, NamedCall
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

TOOL_FORMATS = [
    ToolFormat(
        opening="<｜tool▁calls▁begin｜>",
        call=NamedCall(
            start="<｜tool▁call▁begin｜>",
            after_name="<｜tool▁sep｜>",
            arguments=JsonArguments(),
            end="<｜tool▁call▁end｜>",
        ),
        closing="<｜tool▁calls▁end｜>",
    )
]
