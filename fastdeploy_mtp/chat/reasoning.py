"""Splits the thought that opens an answer from the rest, however the text is cut."""

from typing import Literal

from fastdeploy_mtp.text.detokenizer import split_off_start_of

OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"
# Where a prompt leaves the model: free to begin a thought, or already inside one.
Thinking = Literal["possible", "begun"]


def thinking_after(prompt: str) -> Thinking | None:
    end = prompt.rstrip()
    if end.endswith(CLOSE_THOUGHT):
        return None
    return "begun" if end.endswith(OPEN_THOUGHT) else "possible"


class ReasoningParser:
    """The white space around a thought is dropped."""

    def __init__(self, thinking: Thinking) -> None:
        self._stage: Thinking | Literal["ended"] = thinking
        self._held = ""
        self._strips_start = thinking == "begun"

    def push(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns what this adds to the thought and to the answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._stage == "possible":
            start = text.lstrip()
            if start.startswith(OPEN_THOUGHT):
                self._stage, self._strips_start = "begun", True
                text = start.removeprefix(OPEN_THOUGHT)
            elif OPEN_THOUGHT.startswith(start) and not is_last:
                self._held = text
                return "", ""
            else:
                self._stage = "ended"
        if self._stage == "begun":
            inside, closing, text = self._strip_start(text).partition(CLOSE_THOUGHT)
            sure = inside if closing or is_last else split_off_start_of([CLOSE_THOUGHT], inside)[0]
            thought = sure.rstrip()
            if not closing:
                self._held = inside[len(thought) :]
                return thought, ""
            self._stage, self._strips_start = "ended", True
        return thought, self._strip_start(text)

    def _strip_start(self, text: str) -> str:
        if self._strips_start:
            text = text.lstrip()
            self._strips_start = not text
        return text
