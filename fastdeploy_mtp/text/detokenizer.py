"""Turns tokens into text one at a time, holding back whatever may yet change."""

from collections.abc import Sequence

from fastdeploy_mtp.text.tokenizer import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 5
# A character has at most four bytes, so a longer run of broken text will never mend.
_MAX_HELD_TOKENS = 8


class Detokenizer:
    """Decodes each token beside those before it, which decide its leading space."""

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._window = list(prompt_token_ids[-_CONTEXT_TOKENS:])
        self._sent = len(self._decode(self._window).rstrip(_REPLACEMENT))
        self._num_context = len(self._window)

    def push(self, token_id: int) -> str:
        """The text that this token completes. An unfinished character is never returned."""
        self._window.append(token_id)
        text = self._decode(self._window)
        whole = text.rstrip(_REPLACEMENT)
        if len(self._window) - self._num_context > _MAX_HELD_TOKENS:
            whole = max(whole, text[:-3], key=len)
        fresh, self._sent = whole[self._sent :], max(self._sent, len(whole))
        if fresh and whole == text:
            self._window = self._window[self._num_context :]
            self._num_context = len(self._window)
            self._sent = len(self._decode(self._window))
        return fresh


class StopStrings:
    """Gives the same result however the text is cut into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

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
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        keep_from = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self._held = text[keep_from:]
        return text[:keep_from]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
