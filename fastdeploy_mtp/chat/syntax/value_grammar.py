"""The grammar for a JSON schema in a notation whose keys and strings are not written as JSON's.

llguidance compiles a schema only to JSON, so here it is left just numbers, booleans and null.
"""

import json
from dataclasses import replace
from typing import Any, Protocol

from fastdeploy_mtp.chat.schemas import TYPES, Schema
from fastdeploy_mtp.chat.syntax.lark import Lark, one_of, quote
from fastdeploy_mtp.chat.syntax.unquoted_strings import STRING_KEYWORDS, string_expression
from fastdeploy_mtp.errors import InputError

_PLACE = "in a tool's parameters, with this model"
_MOST_RULES = 10_000
_MOST_ITEMS = 10**6  # more than any answer has room for
_NUMBER_KEYWORDS = (
    *("enum", "const", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
_CONTAINER_KEYWORDS = (
    *("properties", "required", "additionalProperties"),
    *("items", "prefixItems", "minItems", "maxItems"),
)


class Notation(Protocol):
    def in_order(self, keys: list[str]) -> list[str]: ...

    def key_grammar(self, lark: Lark, key: str | None) -> str:
        """With what parts it from its value. None stands for any key."""

    def string_grammar(self, lark: Lark, text: str) -> str:
        """For the strings that match a regular expression."""


def value_grammar(lark: Lark, schema: Schema, notation: Notation) -> str:
    return _Rules(lark, notation).write(schema)


class _Rules:
    """Each schema is named before it is written, since references may form cycles."""

    def __init__(self, lark: Lark, notation: Notation) -> None:
        self._lark, self._notation = lark, notation
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Schema]] = []

    def write(self, schema: Schema) -> str:
        start = self._value(schema)
        while self._pending:
            name, schema = self._pending.pop()
            self._lark.define(name, one_of(self._alternatives(schema)))
        return start

    def _value(self, schema: Schema) -> str:
        schema = schema.resolved()
        if (key := json.dumps(schema.body)) not in self._names:
            if len(self._names) >= _MOST_RULES:
                raise InputError(f"a tool's schema may have {_MOST_RULES:,} parts with this model")
            self._names[key] = self._lark.declare()
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _alternatives(self, schema: Schema) -> list[str]:
        lark = self._lark
        if union := schema.union():
            # Its branches would replace other keywords, and not add to them.
            schema.refuse_other_keywords(("anyOf", "type"), f"on a union {_PLACE}")
            return list(map(self._value, union))
        keywords = (*STRING_KEYWORDS, *_NUMBER_KEYWORDS, *_CONTAINER_KEYWORDS)
        schema.refuse_other_keywords(keywords, _PLACE)
        types, alternatives = schema.types() or set(TYPES), []
        if "string" in types:
            text = string_expression(_only(schema, STRING_KEYWORDS))
            alternatives.append(self._notation.string_grammar(lark, text))
        if scalars := sorted(types - {"string", "array", "object"}):
            alternatives.append(lark.json(_only(schema, _NUMBER_KEYWORDS, type=scalars)))
        if schema.values is not None:
            containers = (each for each in schema.values if isinstance(each, list | dict))
            return alternatives + list(map(self._constant, containers))
        if "array" in types:
            alternatives.append(f'"[" {self._items(schema)} "]"')
        if "object" in types:
            alternatives.append(f'"{{" {self._members(schema)} "}}"')
        return alternatives

    def _constant(self, value: Any) -> str:
        lark, notation, comma = self._lark, self._notation, ' "," '
        if isinstance(value, list):
            return f'"[" {comma.join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            keys = notation.in_order(list(value))
            members = (f"{notation.key_grammar(lark, k)} {self._constant(value[k])}" for k in keys)
            return f'"{{" {comma.join(members)} "}}"'
        if isinstance(value, str):
            return notation.string_grammar(lark, quote(value))
        return quote(json.dumps(value))

    def _items(self, schema: Schema) -> str:
        prefix, rest = schema.items()
        least, most = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        if schema.body.get("items") is False:
            most = len(prefix) if most is None else min(most, len(prefix))
        if most is not None and most < least:
            raise InputError("a tool's schema has an array that no number of items fits")
        first = (prefix or [rest])[:most]
        later = ""
        if most is None or most > len(first):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            later = f'("," {self._value(rest)}){{{counts}}}'
        for at, item in reversed(list(enumerate(first))):
            comma = '","' * bool(at)
            later = self._lark.rule(f"{comma} {self._value(item)} {later}") + "?" * (at >= least)
        return later

    def _members(self, schema: Schema) -> str:
        """Other keys are allowed only if it names none, as one could repeat a named key."""

        def member(key: str | None) -> str:
            value = self._value(schema.member(key or ""))
            return f"{self._notation.key_grammar(self._lark, key)} {value}"

        keys, required = self._notation.in_order(schema.key_names()), set(schema.required)
        if not keys and (schema.allows_any_key or schema.body.get("additionalProperties")):
            return f'({member(None)} ("," {member(None)})*)?'

        def run_of(keys: list[str]) -> tuple[str, str]:
            """At least one of these members, and what they may add after an earlier member."""
            if len(keys) == 1:
                return member(keys[0]), f'("," {member(keys[0])})' + "?" * (keys[0] not in required)
            # By halves, as a chain of rules for each key would overflow llguidance's stack.
            left, right = keys[: len(keys) // 2], keys[len(keys) // 2 :]
            (some_left, more_left), (some_right, more_right) = run_of(left), run_of(right)
            some = [f"{some_left} {more_right}", *[some_right] * required.isdisjoint(left)]
            return self._lark.rule(one_of(some)), self._lark.rule(f"{more_left} {more_right}")

        return f"({run_of(keys)[0]})" + "?" * (not required) if keys else ""


def _only(schema: Schema, keywords: tuple[str, ...], **added: Any) -> Schema:
    return replace(schema, body={k: v for k, v in schema.body.items() if k in keywords} | added)


def _count(schema: Schema, keyword: str) -> int | None:
    count = schema.body.get(keyword)
    if type(count) is int and count >= 0:
        return min(count, _MOST_ITEMS)
    if count is not None:
        schema.cannot_enforce(f"keyword {keyword!r}, set to {count!r:.80},")
    return None
