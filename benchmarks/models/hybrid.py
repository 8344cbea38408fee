"""A model with recurrent layers in 8 bits, against llama.cpp.

Targets: decode and prefill at 1.2x its speed, and four tokens verified in 1.25x the time of one.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.peers import ours
from benchmarks.peers.llama import Build
from benchmarks.peers.peer_flags import FLAGS, LLAMA_CPP
from benchmarks.peers.turns import OURS, Entrant, Sample, race
from fastdeploy_mtp import LLM
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Moves
from fastdeploy_mtp.worker.warm_up import time_target
from fastdeploy_mtp.worker.worker import Worker

PROMPT, STEPS, ROUNDS = 512, 24, 3
LEAST_RATIO, MOST_COST = 1.2, 1.25


def speed(samples: list[Sample | None]) -> float:
    return sum(s.tokens for s in samples if s) / sum(s.seconds for s in samples if s)


def against_peer(options: dict[str, Any], peer: Build, gguf: Path) -> Iterator[float]:
    def with_flags(flags: str) -> Entrant:
        return Entrant(peer.name, flags, lambda _: peer.bench(gguf, flags, PROMPT, STEPS))

    with LLM(**options, speculative_config={"method": "none"}) as llm:
        ours.run(llm, 16, 1)
        entrants = [Entrant(OURS, "", lambda _: ours.run(llm, PROMPT, STEPS))]
        entrants += map(with_flags, FLAGS[LLAMA_CPP].choices)
        series = race(entrants, ROUNDS)
    for phase in ("decode", "prefill"):
        own, *others = (speed([getattr(run, phase) for run in each.runs]) for each in series)
        print(f"{phase}: {own:.1f} against {max(others):.1f} tokens/s, {own / max(others):.2f}x")
        yield own / max(others)


def cost_of_four(options: dict[str, Any]) -> float:
    """The dearest case: all three drafts are accepted, and the states take them in afterwards."""
    suffix = {"speculative_config": {"method": "suffix"}}
    runner, ratios = Worker(EngineConfig.from_options(options | suffix)).runner, []
    for _ in range(21):
        verifying, started = time_target(runner, 4, 128), time.perf_counter()
        runner.target.move_kv(Moves(drafts=[(slot, 0) for slot in (1, 2, 3)]))
        ratios.append((verifying + time.perf_counter() - started) / time_target(runner, 1, 128))
    print(f"four tokens cost {statistics.median(ratios):.2f}x one")
    return statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--gguf", type=Path, required=True, help="the same model in Q8_0")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    options = {"model": args.model, "quantization": "wint8", "num_threads": args.threads}
    options |= {"enable_prefix_caching": False, "max_model_len": 2048}
    with tempfile.TemporaryDirectory() as scratch:
        peer = Build(LLAMA_CPP, args.llama_cpp.resolve(), args.threads, Path(scratch))
        ratios = list(against_peer(options, peer, args.gguf.resolve()))
    return int(cost_of_four(options) > MOST_COST or min(ratios) < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
