"""Follows one engine request, and turns its tokens into the pieces that users see."""

import dataclasses
import time

from fastdeploy_mtp.chat.answer_parser import AnswerParser
from fastdeploy_mtp.chat.events import CallEnded, Event, TextDelta, ThoughtDelta
from fastdeploy_mtp.client.outputs import CompletionOutput, RequestMetrics, RequestOutput
from fastdeploy_mtp.client.prompts import Prompt
from fastdeploy_mtp.ipc.messages import Delta, Request, Source
from fastdeploy_mtp.sampling_params import SamplingParams
from fastdeploy_mtp.text.detokenizer import Detokenizer, StopStrings
from fastdeploy_mtp.text.tokenizer import Tokenizer


class Choice:
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        prompt_index: int,
        params: SamplingParams,
        tokenizer: Tokenizer,
    ) -> None:
        self.request = request
        self._prompt = prompt
        self._prompt_index = prompt_index
        self._stops = StopStrings(params.stop_strings, params.include_stop_str_in_output)
        self._parser = AnswerParser(prompt.answer)
        sought = [*params.stop_strings, *prompt.answer.tags]
        self._detokenizer = Detokenizer(
            tokenizer, prompt.token_ids, sought, params.skip_special_tokens
        )
        self._metrics = RequestMetrics(arrival_time=time.time())
        self._num_cached_tokens = 0
        self._arrived = time.monotonic()

    def advance(self, delta: Delta, received: float) -> RequestOutput:
        """Tokens are judged one by one, so that nothing after the end is sent or counted."""
        sampling, metrics, parser = self.request.sampling, self._metrics, self._parser
        output = CompletionOutput(sampling.choice)
        events: list[Event] = []
        texts: list[str] = []
        for token_id in delta.token_ids:
            metrics.num_output_tokens += 1
            text = "" if token_id in sampling.stop_token_ids else self._detokenizer.push(token_id)
            was_thinking = parser.is_thinking
            texts.append(self._sort_out(text, events, is_last=False))
            metrics.num_reasoning_tokens += was_thinking or parser.is_thinking
            if self._stops.stopped or parser.is_done:
                output.finish_reason = "stop"
                break
        else:
            output.finish_reason = delta.finish_reason
            if delta.finish_reason and (rest := self._sort_out("", events, is_last=True)):
                texts[-1:] = ["".join(texts[-1:]) + rest]
        if self._stops.stopped:
            output.finish_reason, output.stop_reason = "stop", self._stops.found
        if output.finish_reason == "stop" and parser.num_calls:
            output.finish_reason = "tool_calls"
        thoughts = (each.text for each in events if isinstance(each, ThoughtDelta))
        output.reasoning_content = "".join(thoughts) or None
        output.tool_calls = [e.call for e in events if isinstance(e, CallEnded) and e.call]
        kept = min(len(texts), len(delta.token_ids))
        output.text, output.token_ids = "".join(texts), delta.token_ids[:kept]
        if sampling.num_logprobs is not None:
            output.logprobs = (delta.logprobs or [])[:kept]

        metrics.last_token_time = received - self._arrived
        if not metrics.num_steps:
            metrics.first_token_time = metrics.last_token_time
            metrics.time_in_queue = delta.seconds_queued
            self._num_cached_tokens = delta.num_cached_tokens
        metrics.num_steps += 1
        metrics.num_draft_tokens += delta.num_drafted
        metrics.num_accepted_tokens += min(kept, len(delta.accepted))
        sources: list[Source] = [*delta.accepted, "target"]
        piece = RequestOutput(
            str(self.request.request_id),
            self._prompt_index,
            self._prompt.text,
            self._prompt.token_ids,
            output,
            dataclasses.replace(metrics),
            self._num_cached_tokens,
            list(zip(texts, sources, strict=False)),
            events=events,
        )
        if delta.prompt_logprobs is not None:
            piece.prompt_logprobs = [None, *delta.prompt_logprobs]
        if error := delta.error:
            piece.error_code, piece.error_msg = 400 if error.kind == "input" else 500, error.reason
        return piece

    def _sort_out(self, text: str, events: list[Event], is_last: bool) -> str:
        """Adds to `events`, and returns their text. Stop strings cut neither thoughts nor calls."""
        stops, first = self._stops, len(events)
        may_stop = self._metrics.num_output_tokens > self.request.sampling.min_tokens

        def add_text(released: str) -> None:
            events.extend([TextDelta(released)] if released else [])

        for event in self._parser.push(text, is_last):
            if isinstance(event, TextDelta):
                add_text(stops.push(event.text, may_stop=may_stop))
            else:
                add_text(stops.flush())
                events.append(event)
            if stops.stopped:
                break
        if is_last:
            add_text(stops.flush())
        return "".join(each.text for each in events[first:] if isinstance(each, TextDelta))
