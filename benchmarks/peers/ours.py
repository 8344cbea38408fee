"""Our engine, timed through all of its processes."""

import random
from collections.abc import Sequence

from benchmarks.peers.turns import Run, Sample
from fastdeploy_mtp import LLM, SamplingParams


def random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 20_000), k=length)


def _exactly(tokens: int, streams: int = 1) -> SamplingParams:
    """Greedy streams would fall into one loop on random weights, and share their experts."""
    return SamplingParams(temperature=int(streams > 1), top_p=1, max_tokens=tokens, ignore_eos=True)


def run(llm: LLM, length: int, steps: int) -> Run:
    [result] = llm.generate(random_prompt(length), _exactly(1 + steps), use_tqdm=False)
    first, last = result.metrics.first_token_time or 0, result.metrics.last_token_time or 0
    return Run(Sample(length, first), Sample(steps, last - first))


def decode(llm: LLM, prompts: Sequence[list[int]], steps: int) -> Sample:
    """From the first token to the last. The prompts must fit one step together."""
    params = _exactly(1 + steps, len(prompts))
    results = [each.metrics for each in llm.generate(prompts, params, use_tqdm=False)]
    seconds = max((each.last_token_time or 0) - (each.first_token_time or 0) for each in results)
    return Sample(steps * len(prompts), seconds)
