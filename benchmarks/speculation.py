"""One stream with the default speculation, against our own plain decoding.

Two engines take turns on each prompt, with cold caches, and each answer is timed from its first
token to its last. Greedy targets: 1.8x in bf16 and 1.65x in wint8, with no category under 1.2x.
Sampled: 1.4x. Without --prompts the task is to return a file with one name changed: 3x.
"""

import argparse
import inspect
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from fastdeploy_mtp import LLM, RequestOutput, SamplingParams, host
from fastdeploy_mtp.engine import block_pool
from fastdeploy_mtp.models.files import read_text
from fastdeploy_mtp.text.chat_template import Message
from fastdeploy_mtp.text.prompt_file import read_prompts

Pair = tuple[RequestOutput, RequestOutput]


def code_edits() -> list[tuple[str, list[Message]]]:
    edits: list[tuple[Callable[..., object], str, str]] = [
        (block_pool.BlockPool.release, "block", "page"),
        (block_pool.BlockPool.allocate, "block", "index"),
        (host.usable_cores, "limits", "bounds"),
        (host.available_memory, "folder", "group"),
    ]
    ask = "```python\n{}```\n\nRename the variable `{}` to `{}`, and return the whole code."
    texts = [ask.format(inspect.getsource(code), old, new) for code, old, new in edits]
    return [("code edit", [{"role": "user", "content": text}]) for text in texts]


def categorised_prompts(path: Path) -> list[tuple[str, list[Message]]]:
    chats = read_prompts(path)
    lines = read_text(path).splitlines() if path.suffix == ".jsonl" else []
    entries = [json.loads(line) for line in lines if line.strip()] or [None] * len(chats)
    names = [each.get("category", "") if isinstance(each, dict) else "" for each in entries]
    return list(zip(names, chats, strict=True))


def report(name: str, pairs: Sequence[Pair]) -> float:
    tokens = sum(plain.metrics.num_output_tokens - 1 for plain, _ in pairs)
    plain_speed, speed = (
        tokens
        / sum((r.metrics.last_token_time or 0) - (r.metrics.first_token_time or 0) for r in side)
        for side in zip(*pairs, strict=True)
    )
    steps = sum(result.metrics.num_steps - 1 for _, result in pairs)
    drafts = sum(result.metrics.num_draft_tokens for _, result in pairs)
    print(
        f"{name} ({len(pairs)} prompts): plain {plain_speed:.1f} tokens/s, ours {speed:.1f}, "
        f"ratio {speed / plain_speed:.2f}; {tokens / steps:.2f} tokens and {drafts / steps:.1f} "
        "drafts per step"
    )
    return speed / plain_speed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--every", type=int, default=1, help="use every nth prompt")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--speculative-config")
    args = parser.parse_args()

    prompts = categorised_prompts(args.prompts) if args.prompts else code_edits()
    options = {"quantization": args.quantization, "enable_prefix_caching": False}
    by_category: dict[str, list[Pair]] = defaultdict(list)
    with (
        LLM(args.model, speculative_config={"method": "none"}, **options) as plain,
        LLM(args.model, speculative_config=args.speculative_config, **options) as speculating,
    ):
        for seed, (category, chat) in enumerate(prompts[:: args.every]):
            params = SamplingParams(temperature=args.temperature, max_tokens=128, seed=seed)
            order = [plain, speculating][:: 1 if seed % 2 else -1]
            results = {llm: llm.chat(chat, params, use_tqdm=False)[0] for llm in order}
            if results[plain].outputs != results[speculating].outputs:
                sys.exit("speculation changed the output")
            by_category[category].append((results[plain], results[speculating]))

    least = min(report(name, pairs) for name, pairs in by_category.items())
    overall = report("all", [pair for pairs in by_category.values() for pair in pairs])
    target = 1.4 if args.temperature else 1.65 if args.quantization else 1.8
    return int(overall < (target if args.prompts else 3) or (least < 1.2 and not args.temperature))


if __name__ == "__main__":
    sys.exit(main())
