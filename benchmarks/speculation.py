"""Greedy decoding with MTP against our own plain decoding. Target: 1.3x for one stream.

Two engines take turns on each prompt, or each batch of prompts, with cold caches. One stream is
timed from its first token to its last. A batch is timed whole, prefill included.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from fastdeploy_mtp import LLM, RequestOutput, SamplingParams
from fastdeploy_mtp.text.prompt_file import read_prompts

TARGET = 1.3


class Side:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.results: list[RequestOutput] = []
        self.seconds = 0.0
        self.tokens = 0

    def answer(self, chats: list, params: SamplingParams, streams: int) -> None:
        start = time.perf_counter()
        results = self.llm.chat(chats, params, use_tqdm=False)
        self.seconds += time.perf_counter() - start
        self.tokens += sum(result.metrics.num_output_tokens for result in results)
        if streams == 1:
            self.seconds -= results[0].metrics.first_token_time or 0.0
            self.tokens -= 1
        self.results += results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--every", type=int, default=1, help="use every nth prompt")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--speculative-config", type=json.loads, default={"method": "mtp"})
    args = parser.parse_args()

    chats = read_prompts(args.prompts)[:: args.every]
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
    options = {"quantization": args.quantization, "enable_prefix_caching": False}
    with (
        LLM(args.model, speculative_config={"method": "none"}, **options) as plain_llm,
        LLM(args.model, speculative_config=args.speculative_config, **options) as mtp_llm,
    ):
        plain, mtp = sides = [Side(plain_llm), Side(mtp_llm)]
        for first in range(0, len(chats), args.streams):
            sides.reverse()
            for side in sides:
                side.answer(chats[first : first + args.streams], params, args.streams)

    if [each.outputs for each in plain.results] != [each.outputs for each in mtp.results]:
        sys.exit("speculation changed the output")
    metrics = [result.metrics for result in mtp.results]
    per_step = sum(m.num_output_tokens - 1 for m in metrics) / sum(m.num_steps - 1 for m in metrics)
    accepted = sum(m.num_accepted_tokens for m in metrics)
    drafted = sum(m.num_draft_tokens for m in metrics)
    speed_up = plain.seconds / mtp.seconds
    print(
        f"{len(chats)} prompts, {args.streams} at a time: plain {plain.tokens / plain.seconds:.1f} "
        f"tokens/s, MTP {mtp.tokens / mtp.seconds:.1f}, ratio {speed_up:.2f}; "
        f"{per_step:.2f} tokens per step, {accepted} of {drafted} drafts accepted"
    )
    return int(args.streams == 1 and speed_up < TARGET)


if __name__ == "__main__":
    sys.exit(main())
