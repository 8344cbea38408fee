"""How a family of models marks its thoughts."""

from dataclasses import dataclass
from typing import Literal

from fastdeploy_mtp.chat.syntax.channels import Channels

# Where a prompt leaves the model: free to begin a thought, inside one, or just after one.
Thinking = Literal["possible", "begun", "ended"]


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer_tags: tuple[str, str] | None = None  # if the answer has a pair of its own
    label: str = ""  # a word after the opening, which is no part of the thought
    is_interleaved: bool = False  # A thought may come after text too, and a call may end it.
    channels: Channels | None = None  # if a thought is one of several messages

    @property
    def tags(self) -> set[str]:
        if self.channels:
            return self.channels.tags
        return {self.opening, self.closing, *(self.answer_tags or ())}

    def thinking_after(self, prompt: str) -> Thinking:
        end = prompt.rstrip()
        if end.endswith(self.closing):
            return "ended"
        return "begun" if end.endswith(self.opening + self.label) else "possible"
