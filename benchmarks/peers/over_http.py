"""Any engine's server, timed by the same client."""

import math
from collections.abc import Sequence

from benchmarks.peers.turns import Sample
from fastdeploy_mtp.chat.prompt_file import Entry
from fastdeploy_mtp.entrypoints.bench import serve
from fastdeploy_mtp.entrypoints.bench.http_client import Endpoint, Timing

_MAX_TOKENS = 128
_OPTIONS = {
    "temperature": 0,
    "max_tokens": _MAX_TOKENS,
    "stream": True,
    "stream_options": {"include_usage": True},
}


def _send(
    url: str, prompts: Sequence[Entry], clients: int, **fields: int
) -> tuple[list[Timing], float]:
    bodies = [{"messages": each.messages, **_OPTIONS, **fields} for each in prompts]
    traffic = serve.Traffic("/v1/chat/completions", bodies, clients, math.inf)
    timings, seconds = serve.send(Endpoint(url, None, 600), traffic, 0)
    if errors := [each.error for each in timings if each.error]:
        raise RuntimeError(f"{url}: {errors[0]}")
    return timings, seconds


def warm_up(url: str) -> None:
    _send(url, [Entry([{"role": "user", "content": "Name one colour."}])], 1, max_tokens=8)


def decode(url: str, prompt: Entry, max_tokens: int) -> Sample:
    """From the first token to the last."""
    [timing], _ = _send(url, [prompt], 1, max_tokens=max_tokens)
    return Sample(timing.output_tokens - 1, timing.chunk_times[-1] - timing.chunk_times[0])


def throughput(url: str, prompts: Sequence[Entry], clients: int, is_peer: bool) -> Sample:
    """Every answer has the same length, and every prompt is computed whole."""
    cold = {"cache_prompt": False} if is_peer else {}  # Ours has a flag for it.
    timings, seconds = _send(url, prompts, clients, ignore_eos=True, **cold)
    if any(each.output_tokens != _MAX_TOKENS for each in timings):
        raise RuntimeError(f"{url} gave an answer that is not {_MAX_TOKENS} tokens long")
    waits = tuple(each.chunk_times[0] for each in timings)
    return Sample(sum(each.output_tokens for each in timings), seconds, waits)
