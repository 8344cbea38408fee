"""Writes an answer as Anthropic's Message, or as its events."""

import itertools
import json
import uuid
from collections.abc import Iterator, Sequence

from fastdeploy_mtp.chat.events import (
    ArgumentsDelta,
    CallBegun,
    CallEnded,
    Event,
    TextDelta,
    ThoughtDelta,
)
from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.entrypoints.server.errors import Json, Refusal
from fastdeploy_mtp.entrypoints.server.messages.protocol import MessagesRequest
from fastdeploy_mtp.entrypoints.server.reply import Reply, shown_events, typed_event

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Nothing checks it here, but clients send a thought back only if it has one.
_SIGNATURE = "unsigned"


class MessagesReply(Reply):
    def __init__(self, model_name: str, request: MessagesRequest, num_prompt_tokens: int) -> None:
        self._shows_thoughts = request.shows_thoughts
        self._num_prompt_tokens = num_prompt_tokens
        self._header = {
            "id": f"msg_{request.request_id or uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }
        self._has_started = False
        self._index = -1
        self._open_type: str | None = None

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        [result] = results
        content = []
        events = shown_events(result.events, self._shows_thoughts)
        ended = (e for e in events if isinstance(e, ThoughtDelta | TextDelta) or _is_valid_call(e))
        for _, run in itertools.groupby(ended, type):
            content += _whole_blocks(list(run))
        return self._header | {"content": content, **_ending(result), "usage": self._usage(result)}

    def advance(self, piece: RequestOutput) -> Iterator[str]:
        yield from self._start(piece)
        for event in shown_events(piece.events, self._shows_thoughts):
            yield from map(typed_event, self._translate(event))
        if piece.finished:
            yield from map(typed_event, self._close())
            yield typed_event(
                {"type": "message_delta", "delta": _ending(piece), "usage": self._usage(piece)}
            )

    def keep_alive(self) -> Iterator[str]:
        yield from self._start(None)
        yield typed_event({"type": "ping"})

    def end(self) -> Iterator[str]:
        yield typed_event({"type": "message_stop"})

    def fail(self, refusal: Refusal) -> Iterator[str]:
        yield typed_event(refusal.anthropic_body())

    def _start(self, piece: RequestOutput | None) -> Iterator[str]:
        """It waits for the first token if it can, as only then are the cached tokens known."""
        if not self._has_started:
            self._has_started = True
            usage = self._usage(piece) | {"output_tokens": 0}
            empty: Json = {
                "content": [],
                "stop_reason": None,
                "stop_sequence": None,
                "usage": usage,
            }
            yield typed_event({"type": "message_start", "message": self._header | empty})

    def _translate(self, event: Event) -> Iterator[Json]:
        if isinstance(event, CallBegun):
            yield from self._open(
                {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
            )
        elif isinstance(event, ArgumentsDelta):
            yield self._delta({"type": "input_json_delta", "partial_json": event.text})
        elif isinstance(event, CallEnded):
            yield from self._close()
        elif isinstance(event, ThoughtDelta):
            yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta({"type": "thinking_delta", "thinking": event.text})
        else:
            yield from self._open({"type": "text", "text": ""})
            yield self._delta({"type": "text_delta", "text": event.text})

    def _open(self, block: Json) -> Iterator[Json]:
        if block["type"] != self._open_type:
            yield from self._close()
            self._index, self._open_type = self._index + 1, block["type"]
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open_type:
            self._open_type = None
            yield {"type": "content_block_stop", "index": self._index}

    def _usage(self, result: RequestOutput | None) -> Json:
        cached = result.num_cached_tokens if result else 0
        return {
            "input_tokens": self._num_prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": result.metrics.num_output_tokens if result else 0,
        }


def _is_valid_call(event: Event) -> bool:
    return isinstance(event, CallEnded) and event.call is not None


def _whole_blocks(run: Sequence[Event]) -> list[Json]:
    """From neighbouring events of one type."""
    text = "".join(each.text for each in run if isinstance(each, ThoughtDelta | TextDelta))
    if isinstance(run[0], ThoughtDelta):
        return [{"type": "thinking", "thinking": text, "signature": _SIGNATURE}]
    if isinstance(run[0], TextDelta):
        return [{"type": "text", "text": text}]
    calls = (each.call for each in run if isinstance(each, CallEnded) and each.call)
    return [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
        for call in calls
    ]


def _ending(result: RequestOutput) -> Json:
    output = result.outputs
    if output.finish_reason == "stop" and output.stop_reason:
        return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
    return {"stop_reason": _STOP_REASONS[output.finish_reason or "stop"], "stop_sequence": None}
