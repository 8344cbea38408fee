"""The items of a Response's output, each with the events that open, extend and close it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from fastdeploy_mtp.chat.syntax.reader import Malformed, parse_json
from fastdeploy_mtp.chat.tool_results import as_text
from fastdeploy_mtp.entrypoints.server.errors import Json
from fastdeploy_mtp.entrypoints.server.responses.tools import CUSTOM_KEY


class Item(ABC):
    type: str
    id_prefix: str

    def __init__(self, index: int) -> None:
        self._index = index
        self._id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._status = "in_progress"
        self._pieces: list[str] = []

    def body(self) -> Json:
        return {"type": self.type, "id": self._id, "status": self._status, **self._fields()}

    def open(self) -> Iterator[Json]:
        yield {
            "type": "response.output_item.added",
            "output_index": self._index,
            "item": self.body(),
        }

    def add(self, text: str) -> Iterator[Json]:
        self._pieces.append(text)
        yield from self._deltas(text)

    def close(self, status: str) -> Iterator[Json]:
        if self._status == "in_progress":
            self._status = status
            yield from self._closing_events()
            done = {"type": "response.output_item.done", "output_index": self._index}
            yield done | {"item": self.body()}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {
            "type": f"response.{name}",
            "item_id": self._id,
            "output_index": self._index,
            **fields,
        }

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _deltas(self, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closing_events(self) -> Iterator[Json]: ...


class _TextItem(Item):
    """Its content is one part."""

    part_type: str
    _has_part = False

    def open(self) -> Iterator[Json]:
        yield from super().open()
        self._has_part = True
        yield self._event("content_part.added", content_index=0, part=self._part())

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _text_event(self, name: str, **fields: Any) -> Json:
        return self._event(f"{self.part_type}.{name}", content_index=0, **fields)

    def _fields(self) -> Json:
        return {"content": [self._part()] * self._has_part}

    def _deltas(self, text: str) -> Iterator[Json]:
        yield self._text_event("delta", delta=text)

    def _closing_events(self) -> Iterator[Json]:
        yield self._text_event("done", text=self._text)
        yield self._event("content_part.done", content_index=0, part=self._part())


class Reasoning(_TextItem):
    type, id_prefix, part_type = "reasoning", "rs", "reasoning_text"

    def _fields(self) -> Json:
        return {"summary": [], **super()._fields()}


class Message(_TextItem):
    type, id_prefix, part_type = "message", "msg", "output_text"

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": []}

    def _text_event(self, name: str, **fields: Any) -> Json:
        return super()._text_event(name, **fields, logprobs=[])

    def _fields(self) -> Json:
        return {"role": "assistant", **super()._fields()}


class _Call(Item):
    def __init__(self, index: int, call_id: str, name: str | None, namespace: str | None) -> None:
        super().__init__(index)
        self._names = {"call_id": call_id, "name": name} | (
            {"namespace": namespace} if namespace else {}
        )


class FunctionCall(_Call):
    type, id_prefix = "function_call", "fc"

    def _fields(self) -> Json:
        return self._names | {"arguments": self._text}

    def _deltas(self, text: str) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=text)

    def _closing_events(self) -> Iterator[Json]:
        name = self._names["name"]
        yield self._event("function_call_arguments.done", name=name, arguments=self._text)


class CustomToolCall(_Call):
    """Its input is known only once the JSON around it has closed."""

    type, id_prefix = "custom_tool_call", "ctc"

    def _fields(self) -> Json:
        try:
            arguments = parse_json(self._text)
        except Malformed:
            arguments = {CUSTOM_KEY: ""}
        return self._names | {"input": as_text(arguments.get(CUSTOM_KEY, arguments))}

    def _deltas(self, text: str) -> Iterator[Json]:
        yield from ()

    def _closing_events(self) -> Iterator[Json]:
        text = self._fields()["input"]
        yield self._event("custom_tool_call_input.delta", delta=text)
        yield self._event("custom_tool_call_input.done", input=text)
