"""Decoding with an 8-bit KV cache against the 16-bit one. Target: 1.3x for int8.

The engines take turns, with the prompts in their prefix caches. A round is timed from the first
token of the last stream to begin until the end of the first to finish.
"""

import argparse
import contextlib
import statistics
import sys
import time
from pathlib import Path

from benchmarks.long_texts import long_texts
from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import INT8, KV_QUANT_TYPES
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.text.tokenizer import Tokenizer

TARGET = 1.3


def decode_speed(llm: LLM, prompts: list[list[int]]) -> float:
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    begun: set[int] = set()
    tokens, start = 0, 0.0
    with contextlib.closing(llm.stream(prompts, params)) as pieces:
        for piece in pieces:
            if len(begun) < len(prompts):
                begun.add(piece.prompt_index)
                start = time.perf_counter()
                continue
            tokens += len(piece.outputs.token_ids)
            if piece.finished:
                break
    # The last step's other tokens were computed with the one that was counted.
    return (tokens + len(prompts) - 1) / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization", default="wint8")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--context", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    prompts = long_texts(Tokenizer(locate(args.model)), args.prompts, args.streams, args.context)
    options = {"quantization": args.quantization, "speculative_config": {"method": "none"}}
    speeds: dict[str, list[float]] = {cache: [] for cache in ["none", *KV_QUANT_TYPES]}
    with contextlib.ExitStack() as stack:
        engines = {}
        for cache in speeds:
            llm = stack.enter_context(LLM(args.model, kv_cache_quant_type=cache, **options))
            start = time.perf_counter()
            llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
            seconds = time.perf_counter() - start
            print(f"{cache}: prefill {args.streams * args.context / seconds:.0f} tokens/s")
            engines[cache] = llm
        for _ in range(args.rounds):
            for cache, llm in engines.items():
                speeds[cache].append(decode_speed(llm, prompts))

    ratios = {}
    for cache, own in speeds.items():
        by_round = [ours / plain for ours, plain in zip(own, speeds["none"], strict=True)]
        low, ratios[cache], high = statistics.quantiles(by_round)
        print(
            f"{cache}: decode {statistics.median(own):.0f} tokens/s, ratio {ratios[cache]:.2f} "
            f"(quartiles {low:.2f} and {high:.2f})"
        )
    return int(ratios[INT8] < TARGET)


if __name__ == "__main__":
    sys.exit(main())
