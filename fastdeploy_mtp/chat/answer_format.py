"""What the answer to one prompt may hold. The parser and the grammar both follow this."""

import functools
from dataclasses import dataclass

from fastdeploy_mtp.chat.schemas import Schema
from fastdeploy_mtp.chat.syntax.channels import Channels
from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat, Thinking
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat
from fastdeploy_mtp.chat.tools import ToolUse


@dataclass(frozen=True)
class Calling:
    format: ToolFormat
    use: ToolUse

    @functools.cached_property
    def schemas(self) -> dict[str, Schema]:
        """Of the tools that may be called, by name."""
        return {each.name: Schema(each.parameters, each.strict) for each in self.use.allowed}


@dataclass(frozen=True)
class AnswerFormat:
    calling: Calling | None = None
    reasoning: ReasoningFormat | None = None
    thinking: Thinking = "possible"
    is_continued: bool = False  # The prompt holds its start, so white space there is content.
    channels: Channels | None = None  # if it is a series of messages

    @property
    def calling_in_text(self) -> Calling | None:
        """None if calls are messages of their own."""
        return self.calling if self.calling and not self.calling.format.channels else None

    @property
    def thought_ends(self) -> list[str]:
        if not (reasoning := self.reasoning):
            return []
        calling = self.calling if reasoning.is_interleaved else None
        return [reasoning.closing, *(calling.format.markers if calling else [])]

    @property
    def tags(self) -> set[str]:
        parts = (self.calling and self.calling.format, self.reasoning, self.channels)
        return {tag for part in parts if part for tag in part.tags}
