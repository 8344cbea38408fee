"""Prefill and decode without speculation, interleaved with llama-bench. Target: 1.0x or more.

Ours is timed at the LLM class, through all three processes, with sampling and detokenising.
llama.cpp runs with and without flash attention, and its better result counts.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time

from fastdeploy_mtp import LLM, SamplingParams

PREFILL_TOKENS, DECODE_TOKENS = 512, 64
TARGET = 1.0


def time_ours(llm: LLM) -> tuple[float, float]:
    def seconds(prompt_length: int, max_tokens: int) -> float:
        prompt = random.choices(range(100, 20_000), k=prompt_length)
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.generate(prompt, params, use_tqdm=False)
        return time.perf_counter() - start

    return PREFILL_TOKENS / seconds(PREFILL_TOKENS, 1), DECODE_TOKENS / seconds(1, DECODE_TOKENS)


def time_peer(llama_bench: str, gguf: str, threads: int) -> tuple[float, float]:
    flags = f"-t {threads} -p {PREFILL_TOKENS} -n {DECODE_TOKENS} -fa 0,1 -r 1 -o json".split()
    runs = json.loads(
        subprocess.check_output([llama_bench, "-m", gguf, *flags], stderr=subprocess.DEVNULL)
    )
    prefill, decode = (max(r["avg_ts"] for r in runs if r[key]) for key in ("n_prompt", "n_gen"))
    return prefill, decode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--llama-bench", required=True, help="the path of a native build")
    parser.add_argument("--gguf", required=True, help="the same model: BF16, or Q8_0 against wint8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with LLM(
        args.model,
        quantization=args.quantization,
        num_threads=args.threads,
        speculative_config={"method": "none"},
        enable_prefix_caching=False,
    ) as llm:
        time_ours(llm)  # llama-bench warms up too.
        rounds = [
            (time_ours(llm), time_peer(args.llama_bench, args.gguf, args.threads))
            for _ in range(args.rounds)
        ]

    missed = False
    for index, work in enumerate(["prefill", "decode"]):
        ours, peer = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
        ratios = [each[0][index] / each[1][index] for each in rounds]
        missed |= statistics.median(ratios) < TARGET
        print(
            f"{work}: ours {ours:.1f} tokens/s, llama.cpp {peer:.1f}, ratio "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
