"""Two pipeline stages, over links of given delay and bandwidth.

pruning: 8 streams and a thread for each stage. Target: a setting prunes 40% of its drafts and
keeps 95% of the accepted.
latency: one stream, with 20 ms on each link. Target: speculation is 2x as fast as none.
model: plain decoding against the cost model of docs/scaling.md, and each stage's weights.
"""

import argparse
import contextlib
import re
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.distributed.pipeline_engine import Counts, Pipeline
from benchmarks.distributed.slow_link import Link, slowed
from benchmarks.stepping import Job, short_jobs
from fastdeploy_mtp.host import usable_cores
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.models.families import read_model_config

Options = dict[str, Any]
PLAIN: Options = {"speculative_config": {"method": "none"}}
LINKS = Link(), Link(20), Link(20, 20)


def drafts(prune: bool, chain: int | None = None) -> Options:
    fixed = {"method": "mtp", "num_speculative_tokens": chain, "adaptive": False}
    return {"speculative_config": {"prune": prune} | (fixed if chain else {})}


@contextlib.contextmanager
def pipelines(
    common: Options, settings: Mapping[str, Options], link: Link
) -> Iterator[dict[str, Pipeline]]:
    with slowed(link), contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                contextlib.closing(Pipeline(**{"pipeline_parallel_size": 2, **common, **options}))
            )
            for name, options in settings.items()
        }


def take_turns(
    engines: Mapping[str, Pipeline], jobs: Sequence[Job], streams: int, turns: int, tokens: int
) -> dict[str, Counts]:
    """Whole bursts, since a later stage would work on while another engine had its step."""
    for turn in range(1 + turns):
        for engine in engines.values():
            if turn == 1:  # The first lets the budget learn its costs.
                engine.counts = Counts()
            # One worker is given what one of the two stages has at a time.
            count = streams if engine.stages > 1 else -(-streams // 2)
            engine.run(jobs[turn * streams :][:count], tokens)
    return {name: engine.counts for name, engine in engines.items()}


def pruning(common: Options, jobs: Sequence[Job], turns: int) -> bool:
    settings = {"plain": PLAIN, "budget": drafts(False), "budget, pruned": drafts(True)}
    settings |= {"chain of 6": drafts(False, 6), "chain of 6, pruned": drafts(True, 6)}
    is_met = False
    for link in LINKS:
        with pipelines(common, settings, link) as engines:
            results = take_turns(engines, jobs, 8, turns, tokens=48)
        best = max(each.speed for name, each in results.items() if "pruned" not in name)
        for name, each in results.items():
            pruned, kept = (
                each.pruned / max(1, each.drafts),
                each.accepted / max(1, each.acceptable),
            )
            is_met |= pruned >= 0.4 and kept >= 0.95
            size, batched = each.sent_bytes / each.tokens, each.rounds + each.drafts
            detail = f"padded {size * each.padded_tokens / batched / 1000:.1f}"
            if each.pruned:
                detail = f"pruned {pruned:.1%}, kept {kept:.1%}"
            print(
                f"{link}; {name}: {each.speed:.0f} tokens/s, {each.speed / best:.2f}x the best "
                f"unpruned; {each.drafts / each.rounds:.1f} drafts a step; {size / 1000:.1f} kB a "
                f"token; {detail}",
                flush=True,
            )
    return is_met


def latency(common: Options, jobs: Sequence[Job], turns: int) -> bool:
    # With one stream the stages take turns, so each can have the cores that its own machine would.
    common, ratios = common | {"num_threads": usable_cores()}, []
    for link in LINKS[:2]:
        with pipelines(common, {"plain": PLAIN, "default": {}}, link) as engines:
            plain, default = take_turns(engines, jobs, 1, 3 * turns, tokens=96).values()
        ratios.append(default.speed / plain.speed)
        print(
            f"{link}: plain {plain.speed:.1f} tokens/s, default {default.speed:.1f}, "
            f"{ratios[-1]:.2f}x, with {default.drafts / default.rounds:.1f} drafts and "
            f"{default.tokens / default.rounds:.2f} tokens a step",
            flush=True,
        )
    return ratios[-1] >= 2


def weight_shares(engine: Pipeline) -> list[float]:
    listed = engine.ready.summary.partition("Memory: weights ")[2].partition(", buffers")[0]
    sizes = [int(size.replace(",", "")) for size in re.findall(r"[\d,]+", listed)]
    return [size / sum(sizes) for size in sizes]


def model(common: Options, jobs: Sequence[Job], turns: int) -> bool:
    config = read_model_config(locate(common["model"]))
    layers, token_bytes = config.num_hidden_layers, 4 * config.hidden_size
    settings: dict[str, Options] = {"whole": PLAIN | {"pipeline_parallel_size": 1}, "even": PLAIN}
    settings["lopsided"] = PLAIN | {"pipeline_layers": [layers - 4, 4]}
    errors = []
    for link in LINKS:
        with pipelines(common, settings, link) as engines:
            for streams, batched in (1, 1), (8, 4):
                results = take_turns(engines, jobs, streams, 2 * turns, tokens=12)
                alone = results.pop("whole")
                compute, sending = (
                    batched / alone.speed,
                    link.seconds_to_send(batched * token_bytes),
                )
                for name, measured in results.items():
                    round_trip = compute + 2 * (link.delay_ms / 1000 + sending)
                    slowest = max(compute * max(weight_shares(engines[name])), sending)
                    expected = streams / max(round_trip, streams // batched * slowest)
                    errors.append(abs(measured.speed / expected - 1))
                    print(
                        f"{link}; {streams} streams; {name}: predicted {expected:.0f} tokens/s, "
                        f"measured {measured.speed:.0f}",
                        flush=True,
                    )
    print(f"error: median {statistics.median(errors):.0%}, worst {max(errors):.0%}")
    with pipelines(common, {"default": {}}, Link()) as engines:
        shares = weight_shares(engines["default"])
    print("weights, head included:", " and ".join(f"{share:.1%}" for share in shares))
    return all(abs(share * len(shares) - 1) <= 0.15 for share in shares)


def main() -> int:
    parts = {part.__name__: part for part in (pruning, latency, model)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--turns", type=int, default=4)
    args = parser.parse_args()
    common = {"model": str(locate(args.model)), "quantization": args.quantization}
    return int(not parts[args.part](common, short_jobs(args.model, args.prompts), args.turns))


if __name__ == "__main__":
    sys.exit(main())
