"""A chat in the one form that every API is translated to."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fastdeploy_mtp.chat.effort import ReasoningRequest
from fastdeploy_mtp.chat.tools import ToolUse

Role = Literal["system", "developer", "user", "assistant", "tool"]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object
    id: str = field(default_factory=new_call_id, compare=False)


@dataclass(frozen=True)
class Attachment:
    """Content that the model cannot read, such as an image."""

    kind: str


Block = Text | Thought | ToolCall | Attachment


@dataclass(frozen=True)
class Turn:
    role: Role
    blocks: Sequence[Block]
    name: str | None = None
    tool_call_id: str | None = None  # of the call that a tool's turn answers

    @property
    def text(self) -> str:
        """An attachment leaves a note, except in the model's own turns: it would copy that."""
        return "\n".join(
            each.text if isinstance(each, Text) else f"[{each.kind} left out: only text is read]"
            for each in self.blocks
            if isinstance(each, Text) or (isinstance(each, Attachment) and self.role != "assistant")
        )

    @property
    def thought(self) -> str:
        return "\n".join(each.text for each in self.blocks if isinstance(each, Thought))

    @property
    def calls(self) -> list[ToolCall]:
        return [each for each in self.blocks if isinstance(each, ToolCall)]


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    tools: ToolUse | None = None
    reasoning: ReasoningRequest = field(default_factory=ReasoningRequest)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
