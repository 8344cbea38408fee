"""Decoding speed of `auto` against plain decoding and fixed draft lengths, as streams are added.

Targets: never below 0.97x plain, nor 0.95x the best fixed length. A lone request also loses under
2% to the budget, against a fixed chain of the same drafts.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from benchmarks.stepping import Engine, Job, race, share_weights, short_jobs
from fastdeploy_mtp.ipc.messages import Sampling
from fastdeploy_mtp.speculative import drafter
from fastdeploy_mtp.speculative.budget import AdaptiveBudget, PassKind
from fastdeploy_mtp.speculative.tree import Tip

STREAMS = (1, 2, 4, 8, 16, 32)
TOKENS_PER_STREAM = 160  # With a quarter of this, ratios under load vary by a tenth.


def fixed(length: int) -> dict[str, object]:
    return {"method": "mtp", "num_speculative_tokens": length, "adaptive": False}


CONFIGS = {"plain": {"method": "none"}, "auto": {}, **{f"fixed {n}": fixed(n) for n in (1, 2, 4)}}


def compare(
    label: str, engines: dict[str, Engine], jobs: Sequence[Job], streams: int, tokens: int
) -> dict[str, float]:
    race(list(engines.values()), jobs, streams, tokens=max(400, tokens * streams))
    plain, auto = engines["plain"], engines["auto"]
    ratios = {name: engine.speed / plain.speed for name, engine in engines.items()}
    shown = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items() if name != "plain")
    print(
        f"{label}: plain {plain.speed:.0f} tokens/s; {shown}; auto drafts "
        f"{auto.drafts / auto.rounds:.2f} per request and step",
        flush=True,
    )
    return ratios


class OverruledBudget(AdaptiveBudget):
    """Does all of its work, and then takes the chain."""

    def choose_to_extend(self, source: int, tips: Sequence[Tip], kind: PassKind) -> list[Tip]:
        super().choose_to_extend(source, tips, kind)
        return list(tips[:1])

    def choose_to_verify(self) -> None:
        super().choose_to_verify()
        for tree in self._trees:
            chain = [tree.root]
            while chain[-1].children:
                chain.append(next(iter(chain[-1].children.values())))
            tree.choose(chain[1:])


def budget_overhead(options: dict[str, object], jobs: Sequence[Job]) -> float:
    chain, budget = (
        Engine(**options, speculative_config=fixed(2) | {"adaptive": adaptive})
        for adaptive in (False, True)
    )
    with mock.patch.object(drafter, "AdaptiveBudget", OverruledBudget):
        race([chain, budget], jobs, 1, 900)
    drafts = [engine.drafts / engine.rounds for engine in (budget, chain)]
    ratio = budget.speed / chain.speed
    print(f"budget against chain: {ratio:.3f}, with {drafts[0]:.2f} and {drafts[1]:.2f} drafts")
    return 1 - ratio


def plot(path: Path, title: str, results: list[dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in results[0]:
        ratios = [result[name] for result in results]
        axes.plot(STREAMS, ratios, marker="o", label=name, linewidth=3 if name == "auto" else 1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(STREAMS, list(map(str, STREAMS)))
    axes.set(title=title, xlabel="streams", ylabel="tokens/s over plain decoding's")
    axes.legend()
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--draft-model", help="compares only this and plain decoding")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--tokens-per-stream", type=int, default=TOKENS_PER_STREAM)
    parser.add_argument("--plot", type=Path, help="an image file to write; needs matplotlib")
    args = parser.parse_args()

    jobs = short_jobs(args.model, args.prompts)
    noise = [(job[0], Sampling(128, temperature=100.0, seed=n)) for n, job in enumerate(jobs)]

    share_weights()
    options = {"model": args.model, "quantization": args.quantization}
    configs, tokens = CONFIGS, args.tokens_per_stream
    if args.draft_model:
        configs = {"plain": CONFIGS["plain"], "auto": {"model": args.draft_model}}
    engines = {name: Engine(**options, speculative_config=each) for name, each in configs.items()}
    results = [compare(f"{n} streams", engines, jobs, n, tokens) for n in STREAMS]
    if args.plot:
        plot(args.plot, f"{Path(args.model).name}, {args.quantization or 'bf16'}", results)
    results += [compare(f"noise, {n} streams", engines, noise, n, tokens) for n in (1, 4)]
    pays = all(each["auto"] >= max(0.97, 0.95 * max(each.values())) for each in results)
    is_dear = not args.draft_model and budget_overhead(options, jobs) > 0.02
    return int(is_dear or not pays)


if __name__ == "__main__":
    sys.exit(main())
