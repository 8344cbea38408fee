"""SmolLM2, and any model whose template knows no tools: a JSON list in one pair of tags."""

from fastdeploy_mtp.chat.syntax.calls import JsonCall
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

# The tags and the list are what SmolLM2-1.7B-Instruct was trained on.
_INSTRUCTIONS = """\
You are an expert in composing functions. Answer the question by making one or more function/tool \
calls.

You have access to the following tools:
<tools>{tools}</tools>

Write your calls in exactly this format, with parameters of the right types and no other text.
<tool_call>[
{{"name": "function_name", "arguments": {{"parameter": "value"}}}}
]</tool_call>
If no function fits, or you already have the results, answer in plain words."""
# With the bare result, the model makes the same call again.
_RESULT = "The call returned: {content}\nGiven that, what is the answer? Do not repeat the call."

SMOLLM2 = ToolFormat(
    opening="<tool_call>",
    call=JsonCall(),
    closing="</tool_call>",
    separator=", ",
    is_listed=True,
    instructions=_INSTRUCTIONS,
    result=_RESULT,
    bypasses_template=True,
)
TOOL_FORMATS = [SMOLLM2]
