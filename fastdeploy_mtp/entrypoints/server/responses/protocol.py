"""The request body of OpenAI's Responses API. Nothing is stored, so it must hold the whole chat."""

from typing import Any, Literal

from fastdeploy_mtp.chat.conversation import (
    Block,
    Conversation,
    Role,
    Text,
    Thought,
    ToolCall,
    Turn,
)
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.chat.image_parts import read_attachment
from fastdeploy_mtp.chat.messages import check_turns
from fastdeploy_mtp.chat.tool_results import as_text, read_result
from fastdeploy_mtp.chat.tools import ToolUse, read_tool_use
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder
from fastdeploy_mtp.entrypoints.server.body import Body, HistoryBody, List, Unsupported
from fastdeploy_mtp.entrypoints.server.conversation_request import SingleAnswerRequest, Verbosity
from fastdeploy_mtp.entrypoints.server.output_formats import OutputFormat, StructuredOutputs
from fastdeploy_mtp.entrypoints.server.responses.tools import (
    CUSTOM_KEY,
    Tool,
    chat_tool_choice,
    flat_name,
    flatten,
)
from fastdeploy_mtp.errors import InputError, UnsupportedFieldError

_STATELESS = "this server stores nothing, so send the whole conversation as input, with store false"
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_LOGPROBS = "message.output_text.logprobs"
# Clients ask for it so that they can send a thought back, and the plain text serves for that.
_ENCRYPTED_THOUGHT = "reasoning.encrypted_content"


class _Part(HistoryBody):
    LABELS = ("annotations", "logprobs")
    ALIASES = {"refusal": "text"}

    type: str = "input_text"
    text: str | None = None
    image_url: Any = None
    detail: Any = None

    def read(self) -> Block:
        return read_attachment(dict(self)) if self.text is None else Text(self.text)


class _Item(HistoryBody):
    READ_TYPES = ("message", "reasoning", *_CALLS, *_OUTPUTS)
    LABELS = ("id", "status", "phase", "encrypted_content", "parsed_arguments")

    type: str = "message"
    role: Role | None = None
    content: str | List[_Part] = []
    summary: str | List[_Part] = ""
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None

    def turn(self, ignored: IgnoredFields) -> Turn | None:
        if self.type == "message":
            if not self.role:
                raise InputError("each message in input needs a role")
            return Turn(self.role, _blocks(self.content))
        if self.type == "reasoning":
            thought = Turn("assistant", _blocks(self.content or self.summary)).text
            return Turn("assistant", [Thought(thought)])
        if self.type in _CALLS:
            if not self.name:
                raise InputError(f"each {self.type} in input needs a name")
            arguments = self.arguments if self.type == "function_call" else {CUSTOM_KEY: self.input}
            name = flat_name(self.namespace, self.name)
            return Turn("assistant", [ToolCall(name, as_text(arguments or {}), self.call_id)])
        if self.type in _OUTPUTS:
            return Turn("tool", read_result(self.output), tool_call_id=self.call_id)
        if self.type == "item_reference":
            raise UnsupportedFieldError("input.item_reference", _STATELESS)
        ignored.add(f"input.{self.type}")
        return None


class _TextOptions(Body):
    format: OutputFormat | None = None
    verbosity: Verbosity | None = None


class ResponsesRequest(SingleAnswerRequest):
    LABELS = ("max_tool_calls",)  # It counts only hosted tools.
    HINTS = {"stream_options": [{}, {"include_obfuscation": False}], "context_management": [[]]}
    UNSUPPORTED = {
        **dict.fromkeys(
            ["previous_response_id", "conversation", "prompt"], Unsupported("", advice=_STATELESS)
        ),
        "background": Unsupported(False, advice="this server stores nothing, so stream instead"),
    }
    TURNS_FIELD = "input"

    input: str | List[_Item] = []
    instructions: str | None = None
    tools: List[Tool] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: List[str] = []

    def check_fields(self, ignored: IgnoredFields, place: str = "") -> None:
        super().check_fields(ignored, place)
        for extra in self.include:
            if extra == _LOGPROBS:
                raise UnsupportedFieldError(f"include.{extra}", "use /v1/chat/completions")
            if extra != _ENCRYPTED_THOUGHT:
                ignored.add(f"include.{extra}")

    def _turns(self, ignored: IgnoredFields) -> list[Turn]:
        given = self.input
        items = [_Item(role="user", content=given)] if isinstance(given, str) else given
        turns: list[Turn] = [Turn("system", [Text(self.instructions)])] if self.instructions else []
        blocks: list[Block] = []
        for turn in filter(None, (item.turn(ignored) for item in items)):
            # A thought, a message and calls are items of their own, but one turn to the model.
            if turn.role == "assistant" and turns and turns[-1].role == "assistant":
                blocks += turn.blocks
            else:
                turns.append(Turn(turn.role, blocks := list(turn.blocks), None, turn.tool_call_id))
        if not turns:
            raise InputError("input is required")
        check_turns(turns, self.TURNS_FIELD, ignored)
        return turns

    def _tool_use(self, ignored: IgnoredFields) -> ToolUse | None:
        tools = [each.as_function() for each in flatten(self.tools).values()]
        return read_tool_use(tools, chat_tool_choice(self.tool_choice), self.parallel_tool_calls)

    def _encode(self, builder: PromptBuilder, conversation: Conversation) -> Prompt:
        if self.truncation == "auto":
            return builder.recent_chat(conversation, self._room(builder), self.cache_salt)
        return super()._encode(builder, conversation)

    def _output_formats(self) -> list[OutputFormat | StructuredOutputs | None]:
        return [*super()._output_formats(), self.text.format]

    def _verbosity(self) -> Verbosity | None:
        return self.text.verbosity or self.verbosity


def _blocks(content: str | list[_Part]) -> list[Block]:
    if isinstance(content, str):
        return [Text(content)]
    return [part.read() for part in content]
