"""Writes an answer as a Response and its events. The whole reply is the stream's final state."""

import itertools
import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence

from fastdeploy_mtp.chat.events import (
    ArgumentsDelta,
    CallBegun,
    CallEnded,
    Event,
    ThoughtDelta,
    without_broken_calls,
)
from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.entrypoints.server.errors import Json, Refusal
from fastdeploy_mtp.entrypoints.server.reply import Reply, shown_events, typed_event
from fastdeploy_mtp.entrypoints.server.responses.items import (
    CustomToolCall,
    FunctionCall,
    Item,
    Message,
    Reasoning,
)
from fastdeploy_mtp.entrypoints.server.responses.protocol import ResponsesRequest
from fastdeploy_mtp.entrypoints.server.responses.tools import flatten


class ResponsesReply(Reply):
    def __init__(self, model_name: str, request: ResponsesRequest) -> None:
        self._request = request
        self._tools = flatten(request.tools)
        self._items: list[Item] = []
        self._numbers = itertools.count()
        self._constant = {
            "id": f"resp_{request.request_id or uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            **_settings(request),
        }

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        [result] = results
        *_, last = self._events(without_broken_calls(result.events), result)
        return last["response"]

    def begin(self) -> Iterator[str]:
        yield from self._numbered([{"type": "response.created", "response": self._response()}])
        yield from self.keep_alive()

    def advance(self, piece: RequestOutput) -> Iterator[str]:
        return self._numbered(self._events(piece.events, piece))

    def keep_alive(self) -> Iterator[str]:
        """Codex does not count a comment."""
        return self._numbered([{"type": "response.in_progress", "response": self._response()}])

    def fail(self, refusal: Refusal) -> Iterator[str]:
        """OpenAI's SDK raises on the first event, and Codex reads the second."""
        general = "invalid_prompt" if refusal.status < 500 else "server_error"
        error = {"code": refusal.code or general, "message": refusal.message}
        yield from self._numbered(
            [
                {"type": "error", **error, "param": refusal.param, **refusal.openai_body()},
                {
                    "type": "response.failed",
                    "response": self._response("failed") | {"error": error},
                },
            ]
        )

    def _numbered(self, events: Iterable[Json]) -> Iterator[str]:
        for event in events:
            yield typed_event(event | {"sequence_number": next(self._numbers)})

    def _events(self, events: Sequence[Event], result: RequestOutput) -> Iterator[Json]:
        for event in shown_events(events, self._request.shows_thoughts):
            yield from self._translate(event)
        if not result.finished:
            return
        status = "incomplete" if result.outputs.finish_reason == "length" else "completed"
        if not self._items:  # Clients look for a message, even an empty one.
            yield from self._open(Message(0))
        yield from self._items[-1].close(status)
        response = self._response(status) | {"usage": _usage(result)}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": f"response.{status}", "response": response}

    def _translate(self, event: Event) -> Iterator[Json]:
        items = self._items
        if isinstance(event, CallBegun):
            offered = self._tools.get(event.name)
            kind = CustomToolCall if offered and offered.is_custom else FunctionCall
            name, namespace = (
                (offered.tool.name, offered.namespace) if offered else (event.name, None)
            )
            yield from self._open(kind(len(items), event.id, name, namespace))
        elif isinstance(event, CallEnded):
            yield from items[-1].close("completed" if event.call else "incomplete")
        else:
            text_kind = Reasoning if isinstance(event, ThoughtDelta) else Message
            if not isinstance(event, ArgumentsDelta) and not (
                items and isinstance(items[-1], text_kind)
            ):
                yield from self._open(text_kind(len(items)))
            yield from items[-1].add(event.text)

    def _open(self, item: Item) -> Iterator[Json]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()

    def _response(self, status: str = "in_progress") -> Json:
        return self._constant | {
            "status": status,
            "output": [item.body() for item in self._items],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }


def _settings(request: ResponsesRequest) -> Json:
    """A response repeats its request's."""
    repeated = {"instructions", "parallel_tool_calls", "tool_choice", "truncation"}
    text = request.text.model_dump(by_alias=True, exclude_unset=True)
    settings = {
        **request.model_dump(include={*repeated, "temperature", "top_p"}),
        "tools": [each.model_dump(exclude_unset=True) for each in request.tools],
        "text": {"format": {"type": "text"}} | text,
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "max_output_tokens": request.token_limit,
        "metadata": (request.model_extra or {}).get("metadata", {}),
        "previous_response_id": None,
        "store": False,
    }
    # A request may hold NaN, or 1e999, which is read as infinity. JSON has neither.
    return json.loads(json.dumps(settings), parse_constant=lambda _: None)


def _usage(result: RequestOutput) -> Json:
    inputs, metrics = len(result.prompt_token_ids), result.metrics
    return {
        "input_tokens": inputs,
        "input_tokens_details": {
            "cached_tokens": result.num_cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": metrics.num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": metrics.num_reasoning_tokens},
        "total_tokens": inputs + metrics.num_output_tokens,
    }
