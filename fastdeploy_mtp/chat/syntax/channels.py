"""An answer as a series of messages, each with a header that says what it is and who it is for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastdeploy_mtp.chat.schemas import Schema
from fastdeploy_mtp.chat.syntax.calls import CallEvents, JsonArguments
from fastdeploy_mtp.chat.syntax.lark import Lark, one_of, tags_in
from fastdeploy_mtp.chat.syntax.reader import Malformed, Reader, Reading
from fastdeploy_mtp.chat.tools import NAME_CHARACTERS


class Header(NamedTuple):
    channel: str = ""
    recipient: str | None = None


@dataclass(frozen=True)
class Channels:
    """A message is: start, a channel and a recipient in either order, a type, its body, end.

    The prompt holds the start of the first message, and an EOS token is the end of the last.
    """

    start: str
    before_recipient: str
    before_channel: str
    before_type: str
    before_body: str
    end: str
    # The names of the channels
    thought: str
    commentary: str  # for calls, and for remarks before them
    final: str

    @property
    def tags(self) -> set[str]:
        return set(tags_in(self.start + self.header(self.before_type) + self.end))

    def header(self, channel: str) -> str:
        return self.before_channel + channel + self.before_body

    def header_grammar(self, lark: Lark, start: str) -> str:
        """For a header that begins so, and may go on to say that the body is JSON."""
        types = ("", " json", f" {self.before_type}json", f"{self.before_type}json")
        return lark.rule(one_of(lark.literal(start + each + self.before_body) for each in types))

    def sees_header(self, reader: Reader) -> Reading[bool]:
        return (yield from reader.sees(self.start, self.before_channel, self.before_recipient))

    def read_header(self, reader: Reader) -> Reading[Header]:
        """Raises Malformed if no body follows, and what was read may mean something to a user."""
        pieces: list[str] = []
        yield from reader.accept(self.start)
        has_body = yield from reader.until([self.before_body], pieces.append, trims=False)
        text = "".join(pieces)
        yield from reader.accept(self.before_body)
        if not has_body and (self.before_recipient in text or len(text.split()) > 1):
            raise Malformed
        # Models sometimes begin a header twice, so the last channel counts.
        *_, channel = "", *re.findall(rf"{re.escape(self.before_channel)}\s*(\w+)", text)
        found = re.search(rf"{re.escape(self.before_recipient)}\s*({NAME_CHARACTERS}*)", text)
        is_addressed = found and not self.start.endswith(f">{found[1]}")  # to another than itself
        return Header(channel, found[1] if found and is_addressed else None)


@dataclass(frozen=True)
class AddressedCall:
    """A message whose recipient is the function, and whose body is the arguments."""

    channels: Channels
    namespace: str

    def write(self, name: str, arguments: Mapping[str, Any], call_id: str) -> str:
        header = self.channels.header(f"{self.channels.commentary} json")
        return self._address(name) + header + JsonArguments().write(arguments)

    def read_body(self, reader: Reader, recipient: str, call: CallEvents) -> Reading[None]:
        call.name = recipient.removeprefix(self.namespace)
        if not call.name:
            raise Malformed
        yield from JsonArguments().read(reader, call.schema, call.add_arguments)
        call.end()

    def grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        """Templates write the recipient first, but the models mostly write the channel first."""
        channels, address = self.channels, self._address(name)
        channel = channels.before_channel + channels.commentary
        headers = [
            f"{lark.literal(address)} {channels.header_grammar(lark, channel)}",
            f"{lark.literal(channel + address)} {channels.header_grammar(lark, '')}",
        ]
        return f"{one_of(headers)} {lark.json(schema)}"

    def _address(self, name: str) -> str:
        return f" {self.channels.before_recipient}{self.namespace}{name}"
