"""What an answer is made of, in the order in which the model writes it."""

from collections.abc import Iterable
from dataclasses import dataclass

from fastdeploy_mtp.chat.conversation import ToolCall


@dataclass(frozen=True, slots=True)
class ThoughtDelta:
    text: str


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    name: str
    id: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    text: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """Without a call, it was cut off or malformed, and what the model wrote follows as text."""

    call: ToolCall | None


Event = ThoughtDelta | TextDelta | CallBegun | ArgumentsDelta | CallEnded


def without_broken_calls(events: Iterable[Event]) -> list[Event]:
    """A stream has sent the start of a call by the time it breaks. A whole reply need not."""
    kept: list[Event] = []
    begun_at = 0
    for event in events:
        if isinstance(event, CallBegun):
            begun_at = len(kept)
        kept.append(event)
        if isinstance(event, CallEnded) and event.call is None:
            del kept[begun_at:]
    return kept
