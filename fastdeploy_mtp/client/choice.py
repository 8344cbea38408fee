"""Follows one engine request, and turns its tokens into the pieces that users see."""

import dataclasses
import time

from fastdeploy_mtp.chat.reasoning import CLOSE_THOUGHT, OPEN_THOUGHT, ReasoningParser
from fastdeploy_mtp.chat.tool_calls import ToolCallParser
from fastdeploy_mtp.chat.tools import CLOSE_CALL, OPEN_CALL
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
        # Stop strings end content, and a forced call has none.
        stops = [] if prompt.tools and prompt.tools.is_required else params.stop_strings
        self._stops = StopStrings(stops, params.include_stop_str_in_output)
        self._reasoning = ReasoningParser(prompt.thinking) if prompt.thinking else None
        self._tool_calls = ToolCallParser(prompt.tools) if prompt.tools else None
        tags = [OPEN_THOUGHT, CLOSE_THOUGHT] if prompt.thinking else []
        tags += [OPEN_CALL, CLOSE_CALL] if prompt.tools else []
        self._detokenizer = Detokenizer(tokenizer, prompt.token_ids, stops + tags)
        self._metrics = RequestMetrics(arrival_time=time.time())
        self._num_cached_tokens = 0
        self._arrived = time.monotonic()

    def advance(self, delta: Delta, received: float) -> RequestOutput:
        """Tokens are judged one by one, so that nothing after the end is sent or counted."""
        sampling, metrics, calls = self.request.sampling, self._metrics, self._tool_calls
        output = CompletionOutput(sampling.choice)
        texts: list[str] = []
        for token_id in delta.token_ids:
            metrics.num_output_tokens += 1
            text = ""
            if token_id not in sampling.stop_token_ids:
                may_stop = metrics.num_output_tokens > sampling.min_tokens
                text = self._stops.push(self._detokenizer.push(token_id), may_stop=may_stop)
            texts.append(self._sort_out(text, output, is_last=False))
            if self._stops.stopped or (calls and calls.is_done):
                output.finish_reason = "stop"
                break
        output.finish_reason = output.finish_reason or delta.finish_reason
        if output.finish_reason and (rest := self._sort_out(self._stops.flush(), output, True)):
            texts[-1:] = ["".join(texts[-1:]) + rest]
        if output.finish_reason == "stop" and calls and calls.num_calls:
            output.finish_reason = "tool_calls"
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
        )
        if delta.prompt_logprobs is not None:
            piece.prompt_logprobs = [None, *delta.prompt_logprobs]
        if error := delta.error:
            piece.error_code, piece.error_msg = 400 if error.kind == "input" else 500, error.reason
        return piece

    def _sort_out(self, text: str, output: CompletionOutput, is_last: bool) -> str:
        """Adds thoughts and tool calls to `output`, and returns the rest."""
        if self._reasoning:
            thought, text = self._reasoning.push(text, is_last)
            if thought:
                output.reasoning_content = (output.reasoning_content or "") + thought
        if self._tool_calls:
            text, calls = self._tool_calls.push(text, is_last)
            output.tool_calls += calls
        return text
