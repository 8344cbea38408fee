"""Follows one engine request, and turns its tokens into the pieces that users see."""

import dataclasses
import time

from fastdeploy_mtp.client.outputs import CompletionOutput, RequestMetrics, RequestOutput
from fastdeploy_mtp.client.requests import Prompt
from fastdeploy_mtp.ipc.messages import Delta, Request, Source
from fastdeploy_mtp.text.detokenizer import Detokenizer, StopStrings
from fastdeploy_mtp.text.tokenizer import Tokenizer


class Choice:
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        prompt_index: int,
        stop_strings: list[str],
        tokenizer: Tokenizer,
    ) -> None:
        self.request = request
        self._prompt = prompt
        self._prompt_index = prompt_index
        self._detokenizer = Detokenizer(tokenizer, prompt.token_ids, stop_strings)
        self._stop_strings = StopStrings(stop_strings)
        self._metrics = RequestMetrics(arrival_time=time.time())
        self._arrived = time.monotonic()

    def advance(self, delta: Delta, received: float) -> RequestOutput:
        """Tokens are judged one by one, so that nothing after a stop string is sent or counted."""
        sampling, metrics, stops = self.request.sampling, self._metrics, self._stop_strings
        texts: list[str] = []
        for kept, token_id in enumerate(delta.token_ids, 1):
            texts.append("")
            if token_id not in sampling.stop_token_ids:
                may_stop = metrics.num_output_tokens + kept > sampling.min_tokens
                texts[-1] = stops.push(self._detokenizer.push(token_id), may_stop=may_stop)
            if stops.stopped:
                break
        finish_reason = "stop" if stops.stopped else delta.finish_reason
        if finish_reason:
            texts[-1] += stops.flush()
        sources: list[Source] = [*delta.accepted, "target"]

        metrics.last_token_time = received - self._arrived
        metrics.first_token_time = metrics.first_token_time or metrics.last_token_time
        metrics.num_output_tokens += kept
        metrics.num_steps += 1
        metrics.num_draft_tokens += delta.num_drafted
        metrics.num_accepted_tokens += min(kept, len(delta.accepted))
        logprobs = delta.logprobs and delta.logprobs[:kept]
        return RequestOutput(
            str(self.request.request_id),
            self._prompt_index,
            self._prompt.text,
            self._prompt.token_ids,
            CompletionOutput(
                sampling.choice, "".join(texts), delta.token_ids[:kept], logprobs, finish_reason
            ),
            dataclasses.replace(metrics),
            delta.num_cached_tokens,
            list(zip(texts, sources, strict=False)),
        )
