"""Turns tokens into text one at a time, holding back whatever may yet change."""

import codecs
from collections.abc import Sequence

from fastdeploy_mtp.text.tokenizer import Tokenizer

_MOST_BYTES_IN_A_CHARACTER = 4
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class Detokenizer:
    """Special tokens give no text, unless they are shown or part of something that is sought."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        sought: Sequence[str] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._silent = {
            token_id
            for text, token_id in tokenizer.special_ids.items()
            if skip_special_tokens and not any(text in each for each in sought)
        }
        # Byte fallback marks each byte of a broken character, and byte-level BPE the whole of it.
        errors = "surrogateescape" if tokenizer.has_byte_fallback else "replace"
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors)
        self._is_first = self._silent.issuperset(prompt_token_ids[:-_MOST_BYTES_IN_A_CHARACTER])
        # The prompt may end in the middle of a character.
        for token_id in prompt_token_ids[-_MOST_BYTES_IN_A_CHARACTER:]:
            self.push(token_id)

    def push(self, token_id: int) -> str:
        """The text that this token completes. An unfinished character is never returned."""
        if token_id in self._silent:
            return ""
        raw = self._tokenizer.token_bytes(token_id, is_first=self._is_first)
        self._is_first = False
        return self._decoder.decode(raw).translate(_ESCAPED_BYTES)


def split_off_start_of(sought: Sequence[str], text: str) -> tuple[str, str]:
    """The second part is the longest end of the text that more text could make a sought string."""
    first = max(0, len(text) - max(map(len, sought)))
    starts = range(first, len(text) + 1)
    cut = next(at for at in starts if any(each.startswith(text[at:]) for each in sought))
    return text[:cut], text[cut:]


class StopStrings:
    """Gives the same result however the text is cut into pieces."""

    def __init__(self, stops: Sequence[str], include: bool = False) -> None:
        self.found: str | None = None
        self._stops = stops
        self._include = include
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return text
        already_searched = len(self._held)
        text = self._held + text
        found = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, already_searched - len(stop) + 1))) >= 0
        ]
        if found and may_stop:
            end, start = min(found)
            self.found, self._held = text[start:end], ""
            return text[: end if self._include else start]
        sure, self._held = split_off_start_of(self._stops, text)
        return sure

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
