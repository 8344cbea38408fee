"""One stream with a draft model, against our own plain decoding.

Each answer is timed from its first token to its last, which includes the draft model's reading of
the prompt. Plain steps on the same prompt are timed before and after it, in the same engine.
No category may fall below 0.97x, and sampling must keep nine tenths of the greedy speed-up.
"""

import argparse
import gc
import itertools
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_mtp.chat.prompt_file import read_entries
from fastdeploy_mtp.chat.template import ChatTemplate
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.in_process import InProcessEngine
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.text.tokenizer import Tokenizer

DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PLAIN_STEPS = 4
_request_ids = itertools.count()


@dataclass
class Tally:
    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0
    plain_seconds: float = 0.0  # for as many tokens

    def __iadd__(self, other: "Tally") -> "Tally":
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        return self

    @property
    def speed_up(self) -> float:
        return self.plain_seconds / self.seconds


def create_engine(model: str, draft_model: str, **options: object) -> InProcessEngine:
    # Small blocks, so that the runs on one prompt share nearly all of its prefill.
    given = {"model": model, "speculative_config": {"model": draft_model}, "block_size": 16}
    engine = InProcessEngine(EngineConfig.from_options(given | options))
    gc.freeze()  # as the worker does
    return engine


def decode(engine: InProcessEngine, prompt: list[int], sampling: Sampling) -> Tally:
    """The draft model starts with a cold cache."""
    assert engine.runner.drafter
    engine.runner.drafter.reset_caches()
    engine.add(Request(next(_request_ids), prompt, sampling))
    while not engine.step():
        pass
    tally, started = Tally(), time.perf_counter()
    while engine.has_work:
        for delta in engine.step():
            tally.tokens, tally.steps = tally.tokens + len(delta.token_ids), tally.steps + 1
    tally.seconds = time.perf_counter() - started
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", default=DRAFT_MODEL)
    parser.add_argument("--quantization")
    parser.add_argument("--cpu-isa")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--per-category", type=int, default=2, help="the first prompts of each")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7])
    parser.add_argument("--target", type=float, default=1, help="for the first temperature")
    args = parser.parse_args()

    template = ChatTemplate(folder := locate(args.model), Tokenizer(folder))
    stops = frozenset(filter(None, [template.eos_token_id]))
    by_category = defaultdict(list)
    for entry in read_entries(args.prompts):
        by_category[entry.category].append(template.encode_messages(entry.messages).token_ids)
    options = {"quantization": args.quantization, "cpu_isa": args.cpu_isa}
    engine = create_engine(args.model, args.draft_model, **options)

    def plain_step(prompt: list[int]) -> float:
        plain = decode(engine, prompt, Sampling(1 + _PLAIN_STEPS, speculative=False))
        return plain.seconds / plain.tokens

    tallies: dict[float, defaultdict[str, Tally]] = {
        t: defaultdict(Tally) for t in args.temperatures
    }
    for category, prompts in by_category.items():
        for seed, prompt in enumerate(prompts[: args.per_category]):
            before = plain_step(prompt)
            for temperature, own in tallies.items():
                sampling = Sampling(128, temperature, seed=seed, stop_token_ids=stops)
                tally, after = decode(engine, prompt, sampling), plain_step(prompt)
                tally.plain_seconds, before = tally.tokens * (before + after) / 2, after
                own[str(category)] += tally

    totals = []
    for temperature, own in tallies.items():
        totals.append(total := Tally())
        for each in own.values():
            total += each
        print(
            f"temperature {temperature}: {total.speed_up:.2f}x, {total.tokens / total.steps:.2f} "
            f"tokens a step, plain {total.tokens / total.plain_seconds:.1f} tokens/s; "
            + ", ".join(f"{name} {each.speed_up:.2f}" for name, each in own.items())
        )
    lowest = min(each.speed_up for own in tallies.values() for each in own.values())
    first, slowest = totals[0].speed_up, min(each.speed_up for each in totals)
    return int(first < args.target or slowest < 0.9 * first or lowest < 0.97)


if __name__ == "__main__":
    sys.exit(main())
