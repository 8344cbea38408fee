"""The request body of Anthropic's Messages API."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from fastdeploy_mtp.chat.conversation import Block, Text, Thought, ToolCall, Turn
from fastdeploy_mtp.chat.effort import Effort, ReasoningRequest
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.chat.image_parts import read_attachment
from fastdeploy_mtp.chat.messages import check_turns
from fastdeploy_mtp.chat.tool_results import as_text, read_result
from fastdeploy_mtp.chat.tools import ToolChoice, ToolUse, function_tool, read_tool_use
from fastdeploy_mtp.entrypoints.server.body import Body, HistoryBody, List, Unsupported
from fastdeploy_mtp.entrypoints.server.conversation_request import SingleAnswerRequest
from fastdeploy_mtp.entrypoints.server.output_formats import OutputFormat, StructuredOutputs
from fastdeploy_mtp.errors import InputError, UnsupportedFieldError

# Claude Code puts this first. It differs between conversations, so no prefix would be shared.
_BILLING_LINE = "x-anthropic-billing-header:"


class _Block(HistoryBody):
    READ_TYPES = (
        *("text", "image", "thinking", "tool_use", "tool_result"),
        *("document", "search_result"),
    )
    LABELS = ("cache_control", "citations", "signature", "caller", "parsed_output")

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Any = None
    is_error: bool = False
    source: str | dict[str, Any] = ""
    title: str = ""

    def read(self) -> Iterator[Block]:
        if self.type == "text":
            yield Text(self.text)
        elif self.type == "thinking":
            yield Thought(self.thinking)
        elif self.type == "tool_use":
            yield ToolCall(self.name, as_text(self.input or {}), self.id)
        elif self.type in ("document", "search_result"):
            yield from _read_nested(self.model_dump())
        elif self.type == "tool_result":
            yield from _read_nested(["Error:", self.content] if self.is_error else self.content)
        elif self.type != "redacted_thinking":
            yield read_attachment({"type": self.type, "source": self.source})


class _Message(HistoryBody):
    role: Literal["user", "assistant", "system"]
    content: str | List[_Block] = []

    def turns(self) -> Iterator[Turn]:
        """Each result of a tool is a turn of its own, before whatever else the user says."""
        blocks = self.content
        if not isinstance(blocks, str):
            results = [each for each in blocks if each.type == "tool_result"]
            yield from (Turn("tool", list(e.read()), tool_call_id=e.tool_use_id) for e in results)
            if not (blocks := [each for each in blocks if each.type != "tool_result"]) and results:
                return
        yield Turn(self.role, _read(blocks))


class _Tool(Body):
    LABELS = ("cache_control", "eager_input_streaming")
    HINTS = {"defer_loading": [False], "input_examples": [[]]}

    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    @property
    def is_built_in(self) -> bool:
        """Such a tool has no schema: only Anthropic's models know it."""
        return self.type != "custom" and self.input_schema is None

    def check_fields(self, ignored: IgnoredFields, place: str = "") -> None:
        if self.type == "function" and self.input_schema is None:
            advice = "in this API, a tool has a name, a description and an input_schema"
            raise UnsupportedFieldError(f"{place}function", advice)
        if self.is_built_in:
            return ignored.add(place + self.type)
        return super().check_fields(ignored, place)


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def in_chat_form(self) -> ToolChoice:
        if self.type == "tool":
            return function_tool(self.name)
        return "required" if self.type == "any" else self.type


class _OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(SingleAnswerRequest):
    ALIASES = {"output_format": "response_format"}
    HINTS = {"speed": ["standard"], "context_management": ()}
    UNSUPPORTED = {
        **dict.fromkeys(["container", "mcp_servers", "compaction"], Unsupported([])),
        "thread": Unsupported(advice="this server stores nothing, so send all the messages"),
    }

    system: str | List[_Block] = ""
    messages: List[_Message]
    tools: List[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()

    def _turns(self, ignored: IgnoredFields) -> list[Turn]:
        if not self.messages:
            raise InputError("messages must be a non-empty list")
        system = Turn("system", _without_billing_line(_read(self.system)))
        turns = [system] if system.text else []
        turns += (turn for message in self.messages for turn in message.turns())
        check_turns(turns, "messages", ignored)
        return turns

    def _continues(self, turns: list[Turn]) -> bool:
        """In this API, a final turn of the assistant's is the start of its answer."""
        return self.continue_final_message or (
            turns[-1].role == "assistant" and not turns[-1].calls
        )

    def _tool_use(self, ignored: IgnoredFields) -> ToolUse | None:
        tools = [
            function_tool(each.name, each.description, each.input_schema, each.strict)
            for each in self.tools
            if not each.is_built_in
        ]
        choice = self.tool_choice
        return read_tool_use(tools, choice.in_chat_form(), not choice.disable_parallel_tool_use)

    def _reasoning(self) -> ReasoningRequest:
        request = super()._reasoning()
        return replace(request, effort=request.effort or self.output_config.effort, is_opt_in=True)

    def _output_formats(self) -> list[OutputFormat | StructuredOutputs | None]:
        return [*super()._output_formats(), self.output_config.format]


def _without_billing_line(blocks: list[Block]) -> list[Block]:
    match blocks:
        case [Text(text), *others] if text.startswith(_BILLING_LINE):
            return [Text(text.partition("\n")[2]), *others] if "\n" in text else others
    return blocks


def _read(content: str | list[_Block]) -> list[Block]:
    if isinstance(content, list):
        return [block for each in content for block in each.read()]
    return [Text(content)]


def _read_nested(content: Any) -> list[Block]:
    """Results and documents hold further blocks, or whatever JSON a tool returned."""
    match content:
        case list():
            return [block for each in content for block in _read_nested(each)]
        case (
            {"type": "search_result", "content": inner}
            | {"type": "document", "source": {"type": "text", "data": inner}}
            | {"type": "document", "source": {"type": "content", "content": inner}}
        ):
            return _read_nested([content.get("title") or None, inner])
    return read_result(content)
