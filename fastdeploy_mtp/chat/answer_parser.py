"""Splits an answer into thought, text and tool calls as it arrives."""

import contextlib

from fastdeploy_mtp.chat.answer_format import AnswerFormat, Calling
from fastdeploy_mtp.chat.events import CallEnded, Event, TextDelta, ThoughtDelta
from fastdeploy_mtp.chat.syntax.calls import CallEvents, JsonCall
from fastdeploy_mtp.chat.syntax.channels import AddressedCall, Channels, Header
from fastdeploy_mtp.chat.syntax.reader import Malformed, Reader, Reading
from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat

_Delta = type[TextDelta] | type[ThoughtDelta]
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
        self._gaps: dict[_Delta, str] = {}  # what comes before the next of each kind seen so far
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
        reasoning = self._answer.reasoning
        if channels := self._answer.channels:
            return (yield from self._read_messages(channels))
        tags = (yield from self._read_start(reasoning)) if reasoning else []
        if reasoning and reasoning.is_interleaved:
            tags += [reasoning.opening, reasoning.closing]
        yield from self._read_call_at_start()
        while tag := (yield from self._read_text(tags)):
            yield from self._reader.accept(tag)
            if reasoning and reasoning.is_interleaved:
                self._begin_paragraph(TextDelta)
            if reasoning and tag == reasoning.opening:
                yield from self._read_thought(reasoning, is_new=True)
            yield from self._reader.run_of(_SPACE)
            self._reader.take()

    def _read_start(self, reasoning: ReasoningFormat) -> Reading[list[str]]:
        """Reads up to the answer. Returns the tag that will close it, if one has opened it."""
        reader, thinking = self._reader, self._answer.thinking
        strips = not self._answer.is_continued and thinking != "possible"
        is_new = thinking == "possible" and (yield from reader.accept(reasoning.opening))
        if is_new or thinking == "begun":
            yield from self._read_thought(reasoning, is_new)
            strips = True
        tags = reasoning.answer_tags
        has_tag = tags and (yield from reader.accept(tags[0]))
        if strips or has_tag:
            yield from reader.run_of(_SPACE)
        return [tags[1]] if tags and (has_tag or self._answer.is_continued) else []

    def _read_thought(self, reasoning: ReasoningFormat, is_new: bool) -> Reading[None]:
        """From after its opening, which the prompt holds unless the thought is new."""
        reader, ends = self._reader, self._answer.thought_ends
        self.is_thinking = True
        self._begin_paragraph(ThoughtDelta)
        if is_new:
            yield from reader.accept(reasoning.label, may_be_cut=True)
        if is_new or not self._answer.is_continued:
            yield from reader.run_of(_SPACE)
        yield from reader.until(ends, self._add_thought, trims=True)
        yield from reader.accept(reasoning.closing)
        self.is_thinking = False

    def _read_messages(self, channels: Channels) -> Reading[None]:
        if self._answer.is_continued:
            yield from self._read_body(channels)
        while not self.is_done and (yield from self._reader.peek()):
            self._begin_paragraph(TextDelta)
            self._begin_paragraph(ThoughtDelta)
            header = yield from self._read_header(channels)
            self.is_thinking = header.channel == channels.thought and bool(self._answer.reasoning)
            yield from self._read_body(channels)
            self.is_thinking = False

    def _read_header(self, channels: Channels) -> Reading[Header]:
        """And the call, if the message is one. What turns out to be neither is text."""
        reader, calling = self._reader, self._answer.calling
        if not (yield from channels.sees_header(reader)):
            return Header()
        call = CallEvents(self._add, calling.schemas if calling else {})
        try:
            header = yield from channels.read_header(reader)
            form = calling and calling.format.call
            if header.recipient is not None and isinstance(form, AddressedCall):
                yield from form.read_body(reader, header.recipient, call)
                yield from reader.run_of(_AFTER_CALL)
        except Malformed:
            call.abandon()
            self._add_text(reader.take())
            return Header()
        reader.take()
        return header

    def _read_body(self, channels: Channels) -> Reading[None]:
        """An end that no header follows is text: a model may spell its tags out."""
        reader = self._reader
        add = self._add_thought if self.is_thinking else self._add_text
        if not self.is_thinking:
            yield from self._read_call_at_start()
        while (
            (yield from reader.until([channels.end], add, trims=True))
            if self.is_thinking
            else (yield from self._read_text([channels.end]))
        ):
            reader.take()
            yield from reader.accept(channels.end)
            if not (yield from reader.peek()) or (yield from channels.sees_header(reader)):
                reader.take()
                return
            add(reader.take())

    def _read_call_at_start(self) -> Reading[None]:
        calling = self._answer.calling_in_text
        self._reader.take()
        if (
            calling
            and calling.format.unopened == "at_start"
            and (yield from self._reader.sees("{"))
        ):
            yield from self._read_calls(calling)

    def _read_text(self, ends: list[str]) -> Reading[str | None]:
        """With the calls in it. Returns which of `ends` comes next, or None if it is all read."""
        calling = self._answer.calling_in_text
        markers = ends + (calling.format.markers if calling else [])
        while not self.is_done:
            marker = yield from self._reader.until(markers, self._add_text, trims=True)
            if not calling or marker is None or marker in ends:
                return marker
            yield from self._read_calls(calling)
        return None

    def _read_calls(self, calling: Calling) -> Reading[None]:
        """What turns out not to be a call is text."""
        reader, form = self._reader, calling.format
        assert not isinstance(form.call, AddressedCall)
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

    def _begin_paragraph(self, kind: _Delta) -> None:
        """Thoughts, or messages, that are joined into one field are set apart by a blank line."""
        if kind in self._gaps:
            self._gaps[kind] = "\n\n"

    def _add_delta(self, kind: _Delta, text: str) -> None:
        self._reader.take()
        if text:
            self._events.append(kind(self._gaps.get(kind, "") + text))
            self._gaps[kind] = ""

    def _add_text(self, text: str) -> None:
        self._add_delta(TextDelta, text)

    def _add_thought(self, text: str) -> None:
        self._add_delta(ThoughtDelta, text)
