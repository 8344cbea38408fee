"""vLLM's results: one for each prompt, which holds all of its choices."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastdeploy_mtp.client import outputs as own
from fastdeploy_mtp.ipc.messages import TokenLogprobs
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp.vllm.sampling_params import SamplingParams


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # None for a token that is not among the listed likeliest
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: own.RequestMetrics  # of the first choice
    num_cached_tokens: int


def join_choices(
    request_id: str,
    choices: Sequence[own.RequestOutput],
    params: SamplingParams,
    tokenizer: Tokenizer,
) -> RequestOutput:
    def by_token(entry: TokenLogprobs) -> dict[int, Logprob]:
        """The chosen token comes first."""
        ranks = {token: rank for rank, (token, _) in enumerate(entry.top, 1)}
        return {
            token: Logprob(value, ranks.get(token), text_of(token) if params.detokenize else None)
            for token, value in [(entry.token_id, entry.logprob), *entry.top]
        }

    def text_of(token: int) -> str:
        return tokenizer.token_bytes(token).decode(errors="replace")

    def completion(output: own.CompletionOutput) -> CompletionOutput:
        entries, stop_ids = output.logprobs, params.stop_token_ids or ()
        return CompletionOutput(
            output.index,
            output.text if params.detokenize else "",
            output.token_ids,
            None if entries is None else sum(each.logprob for each in entries),
            None if entries is None else list(map(by_token, entries)),
            output.finish_reason,
            output.stop_reason or next((t for t in output.token_ids[-1:] if t in stop_ids), None),
        )

    first = choices[0]
    scored = [by_token(each) if each else None for each in first.prompt_logprobs or ()] or None
    completions = [completion(each.outputs) for each in choices]
    prompt = first.prompt, first.prompt_token_ids, scored
    return RequestOutput(
        request_id, *prompt, completions, True, first.metrics, first.num_cached_tokens
    )
