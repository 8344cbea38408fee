"""gpt-oss: thoughts, remarks, calls and the answer are each a message on a channel."""

from fastdeploy_mtp.chat.syntax.channels import AddressedCall, Channels
from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat

_CHANNELS = Channels(
    start="<|start|>assistant",
    before_recipient="to=",
    before_channel="<|channel|>",
    before_type="<|constrain|>",
    before_body="<|message|>",
    end="<|end|>",
    thought="analysis",
    commentary="commentary",
    final="final",
)
TOOL_FORMATS = [
    ToolFormat(
        opening="",
        call=AddressedCall(_CHANNELS, namespace="functions."),
        separator=None,
    )
]
REASONING_FORMAT = ReasoningFormat(
    _CHANNELS.header(_CHANNELS.thought), _CHANNELS.end, channels=_CHANNELS
)
