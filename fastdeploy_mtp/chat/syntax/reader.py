"""A cursor over text that is still arriving.

Its methods are generators that yield when they need more. Each decides only on text that cannot
change, so a parser built from them gives the same result however the text is cut.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import msgspec

from fastdeploy_mtp.text.detokenizer import split_off_start_of

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Emit = Callable[[str], None]

_IN_STRING = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r"[\s\d,:.+\-Eaeflnrstu]*")
_CONTROL = re.compile(r"[\0-\x1f]")


class Malformed(Exception):
    """The text is not what the format says, or ends too soon."""


def parse_json(text: str) -> Any:
    """Unlike the standard library, this refuses what is not JSON, such as NaN."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise Malformed from None


class Reader:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._has_ended = False

    def feed(self, text: str, is_last: bool) -> None:
        self._text += text
        self._has_ended = is_last

    def take(self) -> str:
        """What has been read since the last call."""
        read, self._text, self._at = self._text[: self._at], self._text[self._at :], 0
        return read

    def peek(self, ahead: int = 0) -> Reading[str]:
        """A character, or "" at the end."""
        while self._at + ahead >= len(self._text) and not self._has_ended:
            yield
        return self._text[self._at + ahead : self._at + ahead + 1]

    def run_of(self, characters: str) -> Reading[str]:
        """Reads on while a regular expression's character class matches."""
        start = self._at
        while re.match(characters, (yield from self.peek())):
            self._at += 1
        return self._text[start : self._at]

    def skip_exactly(self, character: str) -> Reading[None]:
        if character and (yield from self.peek()) == character:
            self._at += 1

    def accept(self, literal: str, *, may_be_cut: bool = False) -> Reading[bool]:
        """Reads `literal` if it comes next. Models vary their white space, so that is ignored."""
        ahead = 0
        for wanted in "".join(literal.split()):
            while (found := (yield from self.peek(ahead))).isspace():
                ahead += 1
            if not found and may_be_cut:
                break
            if found != wanted:
                return False
            ahead += 1
        self._at += ahead
        return True

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise Malformed

    def sees(self, *literals: str) -> Reading[bool]:
        """Whether one of them comes next. Nothing is read."""
        start = self._at
        for literal in literals:
            if literal.strip() and (yield from self.accept(literal)):
                self._at = start
                return True
        return False

    def until(self, markers: Sequence[str], emit: Emit, *, trims: bool) -> Reading[str | None]:
        """Reads up to the first marker, or to the white space before it if `trims`.

        Returns the marker, which is left unread, or None at the end.
        """
        while True:
            text, marker = self._text[self._at :], None
            if found := [(text.find(each), each) for each in markers if each in text]:
                end, marker = min(found)
                text = text[:end]
            elif markers and not self._has_ended:
                text = split_off_start_of(markers, text)[0]
            if trims and markers and (marker or not self._has_ended):
                text = text.rstrip()
            self._read(len(text), emit)
            if marker or self._has_ended:
                return marker
            yield

    def json_value(self, emit: Emit) -> Reading[None]:
        """Reads to the end of a value. Only its brackets and strings are checked."""
        yield from self.run_of(r"\s")
        if (yield from self.peek()) not in ('"', "[", "{"):
            return emit((yield from self.run_of(r"[\w.+-]")))
        depth = 0
        while True:
            if (character := (yield from self.peek())) == '"':
                yield from self._json_string(emit)
            elif character and character in "[]{}":
                depth += 1 if character in "[{" else -1
                self._read(1, emit)
            elif length := self._matched(_BETWEEN_STRINGS):
                self._read(length, emit)
            else:
                raise Malformed
            if not depth:
                return None

    def json_text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.json_value(pieces.append)
        return "".join(pieces)

    def _json_string(self, emit: Emit) -> Reading[None]:
        def emit_escaped(text: str) -> None:
            # Models write line breaks in strings as they are.
            emit(_CONTROL.sub(lambda found: json.dumps(found[0])[1:-1], text))

        self._read(1, emit)
        while True:
            self._read(self._matched(_IN_STRING), emit_escaped)
            if self._text.startswith('"', self._at):
                return self._read(1, emit)
            if self._has_ended:
                raise Malformed
            yield

    def _matched(self, pattern: re.Pattern[str]) -> int:
        found = pattern.match(self._text, self._at)
        return len(found[0]) if found else 0

    def _read(self, length: int, emit: Emit) -> None:
        if length:
            self._at += length
            emit(self._text[self._at - length : self._at])
