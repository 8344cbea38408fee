"""The whole engine through its processes, on random weights: first its bits, and then its speed."""

import random
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.backends import shapes
from benchmarks.backends.card import kernels
from benchmarks.backends.card.on_torch import IS_REHEARSAL, LIBRARY
from fastdeploy_mtp import LLM, SamplingParams

Result = dict[str, Any]
PLAIN: dict[str, Any] = {"method": "none"}
CHAIN: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}
_STREAMS, _TOKENS, _CONTEXT, _PREFILL = (
    ((1, 2), 4, 3, 8) if IS_REHEARSAL else ((1, 8, 64), 96, 128, 4096)
)


def _engine(shape: shapes.Shape, speculation: dict[str, Any], **options: Any) -> LLM:
    if IS_REHEARSAL:
        shape, options = shapes.TINY, options | {"max_num_batched_tokens": 8, "max_num_seqs": 2}
    model = shape.write(LIBRARY.with_name(f"model-{time.monotonic_ns()}"))
    options |= {"backend": "card", "load_format": "dummy", "enable_prefix_caching": False}
    return LLM(model, speculative_config=speculation, **options)


def exactness() -> Iterator[Result]:
    """A bias toward two tokens lets even a random head be right."""
    rng = random.Random(0)
    lengths = [3, 6] if IS_REHEARSAL else [rng.randint(1, 600) for _ in range(24)]
    prompts = [rng.choices(range(256), k=length) for length in lengths]
    common: dict[str, Any] = {
        "max_tokens": _TOKENS,
        "logprobs": 2,
    }
    params = [
        SamplingParams(
            **common,
            logit_bias={70: 30.0, 70 + bool(seed): 30.0},
            temperature=seed % 2,
            top_p=1 - seed % 3 / 10,
            seed=seed,
        )
        for seed in range(len(prompts))
    ]
    small = {"max_num_seqs": 32, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 512}
    with _engine(shapes.SMALL, PLAIN, **small, async_scheduling=False) as llm:
        jobs = zip(prompts, params, strict=True)
        solo = [llm.generate(*job, use_tqdm=False)[0].outputs.logprobs for job in jobs]
    for name, speculation in {"batched": PLAIN, "chains": CHAIN, "default": {}}.items():
        with _engine(shapes.SMALL, speculation, **small) as llm:
            results = llm.generate(prompts, params, use_tqdm=False)
            results += llm.generate(
                prompts[:2], params[:2], use_tqdm=False
            )  # Few streams get trees.
        differing = sum(a.outputs.logprobs != b for a, b in zip(results, solo + solo, strict=False))
        accepted = sum(each.metrics.num_accepted_tokens for each in results)
        is_ok = not differing and (name != "chains" or accepted > 0)
        yield {"name": name, "ok": is_ok, "differing_requests": differing, "accepted": accepted}


def speed() -> Iterator[Result]:
    """Random weights accept nearly nothing, so a step's time is the figure to compare."""
    bandwidth = kernels.bandwidth()
    for name, speculation in {"plain": PLAIN, "3 drafts": CHAIN, "default": {}}.items():
        started = time.perf_counter()
        with _engine(shapes.EIGHT_B, speculation) as llm:
            yield {"name": f"{name}, start", "seconds": time.perf_counter() - started}
            for streams in _STREAMS:
                # Random logits are flat. This temperature makes them as peaked as a real model's.
                for sampling, temperature in {"greedy": 0, "top_p": 0.2}.items():
                    seconds = min(_step_seconds(llm, streams, temperature) for _ in range(2))
                    result = {"name": f"{name}, {streams} streams, {sampling}"}
                    share = shapes.EIGHT_B.bytes_per_token / seconds / bandwidth
                    figures = {"step_ms": 1000 * seconds, "share_of_bandwidth": share}
                    has_target = (
                        speculation is PLAIN
                        and (streams, temperature) == (1, 0)
                        and not IS_REHEARSAL
                    )
                    yield result | figures | ({"ok": share >= 0.75} if has_target else {})
            seconds = min(_run(llm, 1, _PREFILL, 1, 0)[0].first_token_time for _ in range(2))
            yield {
                "name": f"{name}, prefill of {_PREFILL}",
                "tokens_per_second": _PREFILL / seconds,
            }


def _run(llm: LLM, streams: int, length: int, tokens: int, temperature: float) -> list[Any]:
    prompts = [random.choices(range(256), k=length) for _ in range(streams)]
    params = SamplingParams(temperature=temperature, top_p=0.9, max_tokens=tokens, ignore_eos=True)
    return [each.metrics for each in llm.generate(prompts, params, use_tqdm=False)]


def _step_seconds(llm: LLM, streams: int, temperature: float) -> float:
    """Of the stream that started last, which shared no step with a prompt."""
    last = max(_run(llm, streams, _CONTEXT, _TOKENS, temperature), key=lambda m: m.first_token_time)
    steps = max(1, _TOKENS - 1 - last.num_accepted_tokens)
    return (last.last_token_time - last.first_token_time) / steps
