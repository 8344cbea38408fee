"""A chat in the one form that every API is translated to."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import PIL.Image

from fastdeploy_mtp.chat.effort import ReasoningRequest
from fastdeploy_mtp.chat.tools import ToolUse
from fastdeploy_mtp.media.processor import ProcessedImage

Role = Literal["system", "developer", "user", "assistant", "tool"]
ImageSource = str | Path | PIL.Image.Image  # A string is a URL.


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


@dataclass(frozen=True, eq=False)
class Attachment:
    """Content that the model does not get, such as a sound."""

    kind: str
    reason: str = "only text is read"


@dataclass(frozen=True, eq=False, kw_only=True)
class Image(Attachment):
    """As a request gives it. It is an attachment like any other, until it is read."""

    source: ImageSource | None = field(repr=False)
    detail: str = "auto"


@dataclass(frozen=True, eq=False)
class SeenImage:
    processed: ProcessedImage
    num_tokens: int


Block = Text | Thought | ToolCall | Attachment | SeenImage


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
            each.text if isinstance(each, Text) else f"[{each.kind} left out: {each.reason}]"
            for each in self.blocks
            if isinstance(each, Text) or (isinstance(each, Attachment) and self.role != "assistant")
        )

    @property
    def thought(self) -> str:
        return "\n".join(each.text for each in self.blocks if isinstance(each, Thought))

    @property
    def calls(self) -> list[ToolCall]:
        return [each for each in self.blocks if isinstance(each, ToolCall)]

    @property
    def images(self) -> list[Image]:
        """Those that have not been read."""
        return [each for each in self.blocks if isinstance(each, Image)]


def question_of(turns: Sequence[Turn]) -> Turn | None:
    """The user's last turn, unless it has been answered."""
    last = next((each for each in reversed(turns) if each.role in ("user", "assistant")), None)
    return last if last and last.role == "user" else None


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    tools: ToolUse | None = None
    reasoning: ReasoningRequest = field(default_factory=ReasoningRequest)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
