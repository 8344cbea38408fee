"""GLM: the function's name, and then tags for each key and value. From 4.7 on, all on one line."""

from fastdeploy_mtp.chat.syntax.calls import NamedCall
from fastdeploy_mtp.chat.syntax.tagged_arguments import TaggedArguments
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat


def _with_line_end(line_end: str) -> ToolFormat:
    arguments = TaggedArguments(
        before_key="<arg_key>",
        after_key="</arg_key>",
        before_value=f"{line_end}<arg_value>",
        after_value="</arg_value>",
        ends=("</tool_call>",),
        line_end=line_end,
    )
    return ToolFormat(
        opening="<tool_call>",
        call=NamedCall("", line_end, arguments),
        closing="</tool_call>",
        separator=f"</tool_call>{line_end}<tool_call>",
    )


TOOL_FORMATS = [_with_line_end("\n"), _with_line_end("")]
