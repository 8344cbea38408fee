"""What the answer to one prompt may hold. The parser and the grammar both follow this."""

import functools
from dataclasses import dataclass

from fastdeploy_mtp.chat.schemas import Schema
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

    @property
    def tags(self) -> set[str]:
        calls = self.calling.format.tags if self.calling else set()
        return calls | (self.reasoning.tags if self.reasoning else set())
