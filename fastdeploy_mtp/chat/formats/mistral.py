"""Mistral's three generations of calls, newest first, and its thoughts."""

from fastdeploy_mtp.chat.syntax.calls import JsonArguments, JsonCall, NamedCall
from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

_CALLS = "[TOOL_CALLS]"

TOOL_FORMATS = [
    ToolFormat(_CALLS, NamedCall("", "[ARGS]", JsonArguments()), separator=_CALLS),
    # Small 3.2
    ToolFormat(
        _CALLS, NamedCall("", "[ARGS]", JsonArguments(), before_id="[CALL_ID]"), separator=_CALLS
    ),
    # Nemo
    ToolFormat(_CALLS, JsonCall(has_id=True), separator=", ", is_listed=True),
]
REASONING_FORMAT = ReasoningFormat("[THINK]", "[/THINK]")
