"""How a family of models marks its thoughts."""

from dataclasses import dataclass
from typing import Literal

# Where a prompt leaves the model: free to begin a thought, inside one, or just after one.
Thinking = Literal["possible", "begun", "ended"]


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer_tags: tuple[str, str] | None = None  # if the answer has a pair of its own

    @property
    def tags(self) -> set[str]:
        return {self.opening, self.closing, *(self.answer_tags or ())}

    def thinking_after(self, prompt: str) -> Thinking:
        end = prompt.rstrip()
        if end.endswith(self.closing):
            return "ended"
        return "begun" if end.endswith(self.opening) else "possible"
