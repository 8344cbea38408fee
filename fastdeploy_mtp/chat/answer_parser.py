"""Splits an answer into thought, text and tool calls as it arrives."""

import contextlib

from fastdeploy_mtp.chat.answer_format import AnswerFormat, Calling
from fastdeploy_mtp.chat.events import CallEnded, Event, TextDelta, ThoughtDelta
from fastdeploy_mtp.chat.syntax.calls import CallEvents, JsonCall
from fastdeploy_mtp.chat.syntax.reader import Malformed, Reader, Reading
from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat

_SPACE = r"\s"
# Lists, separators and stray braces are taken in every format.
_BEFORE_JSON_CALLS, _AFTER_CALL = r"[\s\[\]]", r"[\s,;\]}]"


class AnswerParser:
    """The result is the same however the text is cut. White space around tags is dropped."""

    def __init__(self, answer: AnswerFormat) -> None:
        self.num_calls = 0
        self.is_thinking = False
        self._answer = answer
        self._reader = Reader()
        self._events: list[Event] = []
        self._reading = self._read()

    @property
    def is_done(self) -> bool:
        """The one call that was allowed has been made."""
        calling = self._answer.calling
        return bool(self.num_calls and calling and not calling.use.is_parallel)

    def push(self, text: str, is_last: bool) -> list[Event]:
        self._reader.feed(text, is_last)
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _read(self) -> Reading[None]:
        reader, calling, reasoning = self._reader, self._answer.calling, self._answer.reasoning
        closings = (yield from self._read_thought(reasoning)) if reasoning else []
        markers = closings + (calling.format.markers if calling else [])
        reader.take()
        if calling and calling.format.unopened == "at_start" and (yield from reader.sees("{")):
            yield from self._read_calls(calling)
        while not self.is_done:
            marker = yield from reader.until(markers, self._add_text, trims=True)
            if marker is None:
                return
            if calling and marker not in closings:
                yield from self._read_calls(calling)
            else:
                yield from reader.accept(marker)
                yield from reader.run_of(_SPACE)
                reader.take()

    def _read_thought(self, reasoning: ReasoningFormat) -> Reading[list[str]]:
        """Reads up to the answer. Returns the tag that will close it, if one has opened it."""
        reader, thinking = self._reader, self._answer.thinking
        strips = not self._answer.is_continued and thinking != "possible"
        if thinking == "possible" and (yield from reader.accept(reasoning.opening)):
            thinking, strips = "begun", True
        if thinking == "begun":
            self.is_thinking = True
            if strips:
                yield from reader.run_of(_SPACE)
            yield from reader.until([reasoning.closing], self._add_thought, trims=True)
            yield from reader.accept(reasoning.closing)
            self.is_thinking, strips = False, True
        tags = reasoning.answer_tags
        has_tag = tags and (yield from reader.accept(tags[0]))
        if strips or has_tag:
            yield from reader.run_of(_SPACE)
        return [tags[1]] if tags and (has_tag or self._answer.is_continued) else []

    def _read_calls(self, calling: Calling) -> Reading[None]:
        """What turns out not to be a call is text."""
        reader, form = self._reader, calling.format
        yield from reader.accept(form.opening)
        if isinstance(form.call, JsonCall) and "]" in (
            yield from reader.run_of(_BEFORE_JSON_CALLS)
        ):
            yield from self._close(form.closing)  # An empty list is how some models call nothing.
            return
        while True:
            call = CallEvents(self._add, calling.schemas)
            with contextlib.suppress(Malformed):
                yield from form.call.read(reader, call)
            if not call.has_ended:
                call.abandon()
                return self._add_text(reader.take())
            yield from reader.run_of(_AFTER_CALL)
            reader.take()
            if self.is_done or not (yield from reader.sees(form.call.start)):
                return (yield from self._close(form.closing))

    def _close(self, closing: str) -> Reading[None]:
        yield from self._reader.accept(closing, may_be_cut=True)
        yield from self._reader.run_of(_SPACE)
        self._reader.take()

    def _add(self, event: Event) -> None:
        self.num_calls += isinstance(event, CallEnded) and event.call is not None
        self._events.append(event)

    def _add_text(self, text: str) -> None:
        self._reader.take()
        if text:
            self._events.append(TextDelta(text))

    def _add_thought(self, text: str) -> None:
        self._reader.take()
        self._events.append(ThoughtDelta(text))
