"""Arguments like JSON, but with bare keys, and a delimiter around strings that have no escapes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastdeploy_mtp.chat.schemas import MAX_SCHEMA_DEPTH, Schema
from fastdeploy_mtp.chat.syntax.lark import Lark, quote, text_without
from fastdeploy_mtp.chat.syntax.reader import Emit, Malformed, Reader, Reading, parse_json
from fastdeploy_mtp.chat.syntax.unquoted_strings import as_json
from fastdeploy_mtp.chat.syntax.value_grammar import value_grammar

_IN_BARE_KEY = r"""[^:,{}\[\]<"']"""
_IN_BARE_VALUE = r"[^,{}\[\]<]"


@dataclass(frozen=True)
class DelimitedArguments:
    delimiter: str

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self._write(arguments)

    def read(self, reader: Reader, schema: Schema, emit: Emit) -> Reading[None]:
        """Strings are marked, so the schema is not needed to tell types."""
        if not (yield from reader.sees("{")):
            raise Malformed
        yield from self._read_value(reader, emit, 0)

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return value_grammar(lark, schema, self)

    def in_order(self, keys: list[str]) -> list[str]:
        """The template sorts them, in tools and in calls, so the model expects that order."""
        return sorted(keys, key=str.lower)

    def key_grammar(self, lark: Lark, key: str | None) -> str:
        if key is None:
            return r"/[\w.\/-]+( [\w.\/-]+)*:/"
        if _can_be_bare(key):
            return quote(f"{key}:")
        return f'{self.string_grammar(lark, quote(key))} ":"'

    def string_grammar(self, lark: Lark, text: str) -> str:
        inside = lark.text_then(f"{text} & {text_without([self.delimiter])}", self.delimiter)
        return f"{lark.literal(self.delimiter)} {inside}"

    def _write(self, value: Any) -> str:
        if isinstance(value, str):
            return self.delimiter + value + self.delimiter
        if isinstance(value, Mapping):
            members = (
                f"{key if _can_be_bare(key) else self._write(key)}:{self._write(value[key])}"
                for key in self.in_order(list(value))
            )
            return f"{{{','.join(members)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self._write, value))}]"
        return json.dumps(value)

    def _read_value(self, reader: Reader, emit: Emit, depth: int) -> Reading[None]:
        if depth > MAX_SCHEMA_DEPTH:
            raise Malformed
        if (yield from reader.accept(self.delimiter)):
            emit('"')
            yield from self._read_string(reader, lambda text: emit(quote(text)[1:-1]))
            emit('"')
        elif (yield from reader.sees('"')):
            yield from reader.json_value(emit)
        elif (yield from reader.accept("{")):
            separator = "{"
            while not (yield from reader.accept("}")):
                key = yield from self._read_key(reader)
                emit(f"{separator}{quote(key)}: ")
                yield from self._read_value(reader, emit, depth + 1)
                yield from reader.accept(",")
                separator = ", "
            emit("{}" if separator == "{" else "}")
        elif (yield from reader.accept("[")):
            separator = "["
            while not (yield from reader.accept("]")):
                emit(separator)
                yield from self._read_value(reader, emit, depth + 1)
                yield from reader.accept(",")
                separator = ", "
            emit("[]" if separator == "[" else "]")
        elif text := (yield from reader.run_of(_IN_BARE_VALUE)).strip():
            emit(as_json(text, set()))
        else:
            raise Malformed

    def _read_key(self, reader: Reader) -> Reading[str]:
        """Models quote a key in any of three ways, above all if it is not an identifier."""
        pieces: list[str] = []
        if (yield from reader.sees('"')):
            pieces.append(parse_json((yield from reader.json_text())))
        elif (yield from reader.accept("'")):
            pieces.append((yield from reader.run_of("[^']")))
            yield from reader.expect("'")
        elif (yield from reader.accept(self.delimiter)):
            yield from self._read_string(reader, pieces.append)
        else:
            pieces.append((yield from reader.run_of(_IN_BARE_KEY)).strip())
        yield from reader.expect(":")
        return "".join(pieces)

    def _read_string(self, reader: Reader, emit: Emit) -> Reading[None]:
        yield from reader.until([self.delimiter], emit, trims=False)
        yield from reader.expect(self.delimiter)


def _can_be_bare(key: str) -> bool:
    return key == key.strip() and re.fullmatch(f"{_IN_BARE_KEY}+", key) is not None
