"""One stream with the default speculation, against our own plain decoding.

Two engines take turns on each prompt, with cold caches, and each answer is timed from its first
token to its last. Greedy targets: 1.8x in bf16 and 1.65x in wint8, with no category under 1.2x.
Sampled: 1.4x. Without --prompts the task is to return a file with one name changed: 3x.
"""

import argparse
import inspect
import sys
from collections.abc import Callable
from pathlib import Path

from fastdeploy_mtp import LLM, SamplingParams, block_pool, host
from fastdeploy_mtp.chat.prompt_file import Entry, read_entries
from fastdeploy_mtp.entrypoints.bench.offline import ALL, measure_speculation, speculation_table


def code_edits() -> list[Entry]:
    edits: list[tuple[Callable[..., object], str, str]] = [
        (block_pool.BlockPool.release, "block", "page"),
        (block_pool.BlockPool.allocate, "block", "index"),
        (host.usable_cores, "limits", "bounds"),
        (host.available_memory, "folder", "group"),
    ]
    ask = "```python\n{}```\n\nRename the variable `{}` to `{}`, and return the whole code."
    texts = [ask.format(inspect.getsource(code), old, new) for code, old, new in edits]
    return [Entry([{"role": "user", "content": text}]) for text in texts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--every", type=int, default=1, help="use every nth prompt")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--speculative-config")
    args = parser.parse_args()

    prompts = (read_entries(args.prompts) if args.prompts else code_edits())[:: args.every]
    params = SamplingParams(temperature=args.temperature, max_tokens=128)
    options = {"model": args.model, "quantization": args.quantization}
    with (
        LLM(**options, speculative_config={"method": "none"}) as plain,
        LLM(**options, speculative_config=args.speculative_config) as speculating,
    ):
        gains = measure_speculation(plain, speculating, prompts, params)
    print(speculation_table(gains))
    if not gains[ALL].outputs_equal:
        sys.exit("speculation changed the output")
    least, overall = min(gain.speedup for gain in gains.values()), gains[ALL].speedup
    target = 1.4 if args.temperature else 1.65 if args.quantization else 1.8
    return int(overall < (target if args.prompts else 3) or (least < 1.2 and not args.temperature))


if __name__ == "__main__":
    sys.exit(main())
