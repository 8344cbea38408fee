"""The two ways to write one tool call: as a JSON object, or as a name between markers."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from fastdeploy_mtp.chat.conversation import ToolCall, new_call_id
from fastdeploy_mtp.chat.events import ArgumentsDelta, CallBegun, CallEnded, Event
from fastdeploy_mtp.chat.schemas import Schema
from fastdeploy_mtp.chat.syntax.lark import Lark, quote
from fastdeploy_mtp.chat.syntax.reader import Emit, Malformed, Reader, Reading, parse_json
from fastdeploy_mtp.chat.tools import NAME_CHARACTERS

_NINE_CHARACTER_ID = "/[A-Za-z0-9]{9}/"


class CallEvents:
    """Reports one call as it is read. It begins only with its arguments: until then it is text."""

    def __init__(self, emit: Callable[[Event], None], schemas: Mapping[str, Schema]) -> None:
        self.name = ""
        self.has_ended = False
        self._emit, self._schemas = emit, schemas
        self._id = new_call_id()
        self._arguments: list[str] = []

    @property
    def schema(self) -> Schema:
        """A tool that was not offered is still called, so that the client can correct the model."""
        return self._schemas.get(self.name) or Schema({})

    def add_arguments(self, text: str) -> None:
        if not self._arguments:
            self._emit(CallBegun(self.name, self._id))
        self._arguments.append(text)
        self._emit(ArgumentsDelta(text))

    def end(self) -> None:
        parse_json(arguments := "".join(self._arguments))
        self.has_ended = True
        self._emit(CallEnded(ToolCall(self.name, arguments, self._id)))

    def abandon(self) -> None:
        if self._arguments:
            self._emit(CallEnded(None))


class ArgumentsSyntax(Protocol):
    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def read(self, reader: Reader, schema: Schema, emit: Emit) -> Reading[None]:
        """Emits the text of a JSON object."""

    def grammar(self, lark: Lark, schema: Schema) -> str: ...


class JsonArguments:
    def write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def read(self, reader: Reader, schema: Schema, emit: Emit) -> Reading[None]:
        if not (yield from reader.sees("{")):
            raise Malformed
        yield from reader.json_value(emit)

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema)


@dataclass(frozen=True)
class NamedCall:
    start: str  # comes before the name
    after_name: str
    arguments: ArgumentsSyntax
    end: str = ""
    before_id: str = ""  # if the model makes up an id after the name

    def write(self, name: str, arguments: Mapping[str, Any], call_id: str) -> str:
        head = self.start + name + (self.before_id and self.before_id + call_id) + self.after_name
        return head + self.arguments.write(arguments) + self.end

    def read(self, reader: Reader, call: CallEvents) -> Reading[None]:
        yield from reader.expect(self.start)
        yield from reader.run_of(r"\s")
        call.name = yield from reader.run_of(NAME_CHARACTERS)
        if not call.name:
            raise Malformed
        if self.before_id and (yield from reader.accept(self.before_id)):
            yield from reader.run_of(r"\w")
        yield from reader.expect(self.after_name)
        yield from self.arguments.read(reader, call.schema, call.add_arguments)
        call.end()
        yield from reader.accept(self.end, may_be_cut=True)

    def grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.literal(self.start + name + self.after_name)
        if self.before_id:
            before, after = lark.literal(self.start + name + self.before_id), self.after_name
            head = f"{before} {_NINE_CHARACTER_ID} {lark.literal(after)}"
        return f"{head} {self.arguments.grammar(lark, schema)} {lark.literal(self.end)}"


@dataclass(frozen=True)
class JsonCall:
    arguments_key: str = "arguments"
    has_id: bool = False
    is_unmarked: bool = False  # Then other JSON may stand in its place, and is no call.
    start = "{"

    def write(self, name: str, arguments: Mapping[str, Any], call_id: str) -> str:
        call = {"name": name, self.arguments_key: arguments} | (
            {"id": call_id} if self.has_id else {}
        )
        return json.dumps(call, ensure_ascii=False)

    def read(self, reader: Reader, call: CallEvents) -> Reading[None]:
        """The keys may come in any order, but only arguments after the name can stream."""
        yield from reader.expect("{")
        arguments = None
        while not call.has_ended and not (yield from reader.accept("}")):
            key = yield from _read_key(reader)
            if key == "name":
                call.name = yield from _read_string(reader)
            elif key not in ("arguments", "parameters"):
                if self.is_unmarked and key != "type":
                    raise Malformed
                yield from reader.json_text()
            elif call.name and (yield from reader.sees("{")):
                yield from reader.json_value(call.add_arguments)
                call.end()
            else:
                arguments = _as_object((yield from reader.json_text()))
        if call.has_ended:
            while (yield from reader.sees(',"')):  # such as an id
                yield from _read_key(reader)
                yield from reader.json_text()
        elif call.name and (arguments or not self.is_unmarked):
            call.add_arguments(arguments or "{}")
            call.end()
        else:
            raise Malformed

    def grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = quote(f'{{"name": "{name}", "{self.arguments_key}": ')
        if self.is_unmarked:  # Line breaks apart from the head would be lexed as the start of text.
            head = lark.terminal(f"/\\n{{0,2}}/ {head}")
        call_id = [quote(', "id": "'), _NINE_CHARACTER_ID, quote('"')] * self.has_id
        return " ".join([head, lark.json(schema), *call_id, quote("}")])


def _read_key(reader: Reader) -> Reading[str]:
    yield from reader.accept(",")
    key = yield from _read_string(reader)
    yield from reader.expect(":")
    return key


def _read_string(reader: Reader) -> Reading[str]:
    if not (yield from reader.sees('"')):
        raise Malformed
    return parse_json((yield from reader.json_text()))


def _as_object(text: str) -> str:
    """Some models quote their arguments, as OpenAI's API does."""
    value = parse_json(text)
    if value and isinstance(value, str):
        value = parse_json(text := value)
    if value and not isinstance(value, dict):
        raise Malformed
    return text if value else "{}"
