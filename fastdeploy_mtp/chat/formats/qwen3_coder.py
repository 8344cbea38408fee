"""Qwen3-Coder and Qwen3.5: a tag for the function, and one for each parameter."""

from fastdeploy_mtp.chat.syntax.calls import NamedCall
from fastdeploy_mtp.chat.syntax.tagged_arguments import TaggedArguments
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

_PARAMETERS = TaggedArguments(
    before_key="<parameter=",
    after_key=">",
    before_value="",
    after_value="</parameter>",
    ends=("</function>", "</tool_call>"),
    padding="\n",
)
TOOL_FORMATS = [
    ToolFormat(
        opening="<tool_call>",
        call=NamedCall("<function=", ">\n", _PARAMETERS, "</function>"),
        closing="</tool_call>",
        separator="\n</tool_call>\n<tool_call>\n",
        padding="\n",
        unopened="anywhere",
    )
]
