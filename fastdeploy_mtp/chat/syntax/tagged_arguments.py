"""Arguments as pairs of tags. Strings are not quoted, so only the schema tells a value's type."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastdeploy_mtp.chat.schemas import Schema
from fastdeploy_mtp.chat.syntax.lark import Lark, one_of, text_without
from fastdeploy_mtp.chat.syntax.reader import Emit, Malformed, Reader, Reading
from fastdeploy_mtp.chat.syntax.unquoted_strings import as_json, string_expression

_SURELY_JSON = ('{"', '["', '[{"')
_OBJECT_KEYWORDS = ("type", "properties", "required", "additionalProperties")


@dataclass(frozen=True)
class TaggedArguments:
    before_key: str
    after_key: str
    before_value: str
    after_value: str
    ends: tuple[str, ...]  # what may follow the last argument
    padding: str = ""  # a character on each side of a value, which is no part of it
    line_end: str = "\n"

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self._opening(key)
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + self._closing
            + self.line_end
            for key, value in arguments.items()
        )

    def read(self, reader: Reader, schema: Schema, emit: Emit) -> Reading[None]:
        separator = "{"
        while (yield from reader.accept(self.before_key)):
            pieces: list[str] = []
            yield from reader.until([self.after_key], pieces.append, trims=True)
            yield from reader.expect(self.after_key + self.before_value)
            yield from reader.skip_exactly(self.padding)
            key = "".join(pieces).strip()
            emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._read_value(reader, schema.member(key).types(), emit)
            separator = ", "
        if not (yield from reader.sees(*self.ends)):
            raise Malformed
        emit("{}" if separator == "{" else "}")

    def grammar(self, lark: Lark, schema: Schema) -> str:
        """As in JSON, the arguments come in the order of the schema."""
        schema = schema.resolved()
        schema.refuse_other_keywords(_OBJECT_KEYWORDS, "on a tool's parameters, with this model")
        line_end, arguments = lark.literal(self.line_end), []
        for key in schema.key_names():
            value = self._value_grammar(lark, schema.member(key))
            argument = f"({lark.literal(self._opening(key))} {value} {line_end})"
            arguments.append(argument + "?" * (key not in schema.required))
        if not arguments and schema.allows_any_key:
            between = lark.literal(self.after_key + self.before_value + self.padding)
            value = self._value_grammar(lark, schema.member(""))
            return f"({lark.literal(self.before_key)} /[\\w.-]+/ {between} {value} {line_end})*"
        return " ".join(arguments)

    @property
    def _closing(self) -> str:
        return self.padding + self.after_value

    def _opening(self, key: str) -> str:
        return self.before_key + key + self.after_key + self.before_value + self.padding

    def _value_grammar(self, lark: Lark, schema: Schema) -> str:
        strings, others = schema.split_strings()
        alternatives = [f"{lark.json(others)} {lark.literal(self._closing)}"] if others else []
        if strings:
            text = f"{one_of(map(string_expression, strings))} & {text_without([self.after_value])}"
            alternatives.append(lark.text_then(text, self._closing))
        return one_of(alternatives)

    def _read_value(self, reader: Reader, types: set[str], emit: Emit) -> Reading[None]:
        """A value streams once its type is certain."""
        if types and "string" not in types and (yield from reader.sees(*_SURELY_JSON)):
            yield from reader.json_value(emit)
            yield from reader.expect(self.after_value)
        elif types == {"string"} or (
            types == {"string", "null"} and not (yield from reader.sees("null", "None"))
        ):
            emit('"')
            yield from self._read_text(
                reader, lambda text: emit(json.dumps(text, ensure_ascii=False)[1:-1])
            )
            emit('"')
        else:
            pieces: list[str] = []
            yield from self._read_text(reader, pieces.append)
            emit(as_json("".join(pieces), types))

    def _read_text(self, reader: Reader, emit: Emit) -> Reading[None]:
        """The closing tag is part of the text, unless an argument or the end follows it."""
        tag = self.after_value
        followers = [tag + each for each in (self.before_key, *self.ends)]
        while marker := (yield from reader.until([self._closing, tag], emit, trims=False)):
            is_end = yield from reader.sees(*followers)
            yield from reader.expect(tag)
            if is_end:
                return
            emit(marker)
        raise Malformed
