"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from fastdeploy_mtp.chat.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
Part = dict[str, Any]  # one of llguidance's named grammars
_TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


def tags_in(text: str) -> list[str]:
    """The parts of a format's text that a vocabulary may have single tokens for."""
    return _TAG.findall(text)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(markers: Iterable[str]) -> str:
    return " & ".join([ANY_TEXT, *(f"~({ANY_TEXT} {quote(each)} {ANY_TEXT})" for each in markers)])


def one_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Lark:
    """Methods return expressions for use in other rules."""

    def __init__(self, added_id: Callable[[str], int | None]) -> None:
        self._added_id = added_id
        self._rules: dict[str, str] = {}  # names by definition
        self._declared: dict[str, str] = {}  # expressions by name
        self._parts: dict[str, Part] = {}  # by their text

    def is_token(self, text: str) -> bool:
        return self._added_id(text) is not None

    def literal(self, text: str) -> str:
        """A tag that has its own token must be written with it."""
        expressions, plain = [], ""
        for piece in _TAG.split(text):
            if _TAG.fullmatch(piece) and self.is_token(piece):
                expressions += [quote(plain)] * bool(plain) + [f"<[{self._added_id(piece)}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(expressions + [quote(plain)] * bool(plain))

    def terminal(self, expression: str) -> str:
        return self._define("T", f": {expression}")

    def text_then(self, text: str, closing: str) -> str:
        """Text that matches a regular `text`, and then `closing`, which it must not contain."""
        if self.is_token(closing.strip()):
            return f"{self.terminal(text)} {self.literal(closing)}"
        # In one lexeme, as a greedy lexer would not give the start of `closing` back.
        return self._define("text", f"[lazy]: {self.terminal(text)} {quote(closing)}")

    def include(self, part: Part) -> str:
        named = {"name": f"part{len(self._parts)}", **part}
        return f"@{self._parts.setdefault(repr(part), named)['name']}"

    def json(self, schema: Schema) -> str:
        return self.include({"json_schema": schema.for_llguidance()})

    def finish(self, start: str) -> list[Part]:
        rules = [f"start: {start}", *(name + rule for rule, name in self._rules.items())]
        rules += [f"{name}: {expression}" for name, expression in self._declared.items()]
        return [{"name": "answer", "lark_grammar": "\n".join(rules)}, *self._parts.values()]

    def declare(self) -> str:
        """A name for a rule that may refer to itself, and so is defined later."""
        self._declared[name := f"value{len(self._declared)}"] = ""
        return name

    def define(self, name: str, expression: str) -> None:
        self._declared[name] = expression

    def rule(self, expression: str) -> str:
        return self._define("rule", f": {expression}")

    def _define(self, prefix: str, rule: str) -> str:
        return self._rules.setdefault(rule, f"{prefix}{len(self._rules)}")
