"""How a family of models sets its tool calls into an answer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fastdeploy_mtp.chat.schemas import Schema
from fastdeploy_mtp.chat.syntax.calls import JsonCall, NamedCall
from fastdeploy_mtp.chat.syntax.channels import AddressedCall, Channels
from fastdeploy_mtp.chat.syntax.lark import Lark, one_of, tags_in
from fastdeploy_mtp.chat.tools import Tool

_INSTRUCTIONS = """\
# Tools

You can call these tools, each given with the JSON schema of its arguments:
{tools}

To call one, write exactly this, with its name and its arguments:
{example}
If no tool fits, or you already have the results, answer in plain words."""


class WrittenCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str


_EXAMPLE = WrittenCall("function_name", {"parameter": "value"}, "a1b2c3d4e")


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: opening, padding, call, separator, call, padding, closing."""

    opening: str
    call: JsonCall | NamedCall | AddressedCall
    closing: str = ""
    separator: str | None = ""  # None if a turn has only one call
    padding: str = ""
    is_listed: bool = False  # The calls are in square brackets.
    # Where a call counts even without its opening
    unopened: Literal["nowhere", "at_start", "anywhere"] = "nowhere"
    # For templates that leave out tools or results
    instructions: str = _INSTRUCTIONS
    result: str = "The call returned: {content}"
    bypasses_template: bool = False  # Tools, calls and results all become ordinary messages.

    @property
    def channels(self) -> Channels | None:
        """If a call is a message of its own, and not a part of the text."""
        return self.call.channels if isinstance(self.call, AddressedCall) else None

    @property
    def markers(self) -> list[str]:
        """What begins a call in the middle of text."""
        if isinstance(self.call, AddressedCall):
            return []
        return [self.opening, *([self.call.start.strip()] if self.unopened == "anywhere" else [])]

    @property
    def tags(self) -> set[str]:
        return set(tags_in(self.opening + self.write([_EXAMPLE] * 2)))

    def write(self, calls: Iterable[WrittenCall]) -> str:
        separator = "\n" if self.separator is None else self.separator
        body = separator.join(self.call.write(*call) for call in calls)
        body = f"[{body}]" if self.is_listed else self.padding + body + self.padding
        return self.opening * (self.unopened != "at_start") + body + self.closing

    def describe(self, tools: Sequence[Tool]) -> str:
        listed = json.dumps(tools, ensure_ascii=False)
        return self.instructions.format(tools=listed, example=self.write([_EXAMPLE]))

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema], is_parallel: bool) -> str:
        """For all that follows the opening."""
        call = lark.rule(one_of(self.call.grammar(lark, *each) for each in schemas.items()))
        separator = '"," /[ \\n]/' if self.is_listed else lark.literal(self.separator or "")
        calls = call + f" ({separator} {call})*" * (is_parallel and self.separator is not None)
        if self.is_listed:
            return lark.rule(f'"[" "\\n"? {calls} "\\n"? "]" {lark.literal(self.closing)}')
        padding, closing = lark.literal(self.padding), lark.literal(self.padding + self.closing)
        return lark.rule(f"{padding} {calls} {closing}")
