"""What an API provides so that a generation can be delivered in its shape."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from fastdeploy_mtp.chat.events import Event, ThoughtDelta
from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.entrypoints.server.errors import Json, Refusal


class Reply(ABC):
    """The reply to one HTTP request. The methods for streams yield server-sent events."""

    @abstractmethod
    def whole(self, results: Sequence[RequestOutput]) -> Json: ...

    def begin(self) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def advance(self, piece: RequestOutput) -> Iterator[str]: ...

    @abstractmethod
    def keep_alive(self) -> Iterator[str]:
        """Something that the API's clients count as a sign of life, and otherwise pass over."""

    def end(self) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def fail(self, refusal: Refusal) -> Iterator[str]:
        """Takes the place of end()."""


def data_event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def typed_event(body: Json) -> str:
    return f"event: {body['type']}\n{data_event(body)}"


def shown_events(events: Sequence[Event], shows_thoughts: bool) -> list[Event]:
    return [each for each in events if shows_thoughts or not isinstance(each, ThoughtDelta)]
