"""DeepSeek-V3 and R1: the arguments are in a code fence. The tags have U+FF5C and U+2581."""
# ruff: noqa: RUF001

from fastdeploy_mtp.chat.syntax.calls import JsonArguments, NamedCall
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

TOOL_FORMATS = [
    ToolFormat(
        opening="<｜tool▁calls▁begin｜>",
        call=NamedCall(
            start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            after_name="\n```json\n",
            arguments=JsonArguments(),
            end="\n```<｜tool▁call▁end｜>",
        ),
        closing="<｜tool▁calls▁end｜>",
        separator="\n",
    )
]
