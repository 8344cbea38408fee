"""Our engine against llama.cpp and its fork, all on the same GGUF file.

It measures one stream without speculation, and what verifying four tokens costs beside one.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from benchmarks.peers import alone, ours
from benchmarks.peers.llama import Build
from benchmarks.peers.peer_flags import FLAGS, IK_LLAMA_CPP, LLAMA_CPP
from benchmarks.peers.table import Phase, compare
from benchmarks.peers.turns import OURS, Entrant, race
from fastdeploy_mtp import LLM

PROMPT, STEPS = 128, 12
LEAST_DECODE, LEAST_PREFILL, MOST_COST = 1.1, 1.2, 1.3


def against_peers(
    options: dict[str, Any], peers: list[Build], gguf: Path, rounds: int
) -> Iterator[float]:
    def entrant(peer: Build, flags: str) -> Entrant:
        return Entrant(peer.name, flags, lambda _: peer.bench(gguf, flags, PROMPT, STEPS))

    with LLM(**options, speculative_config={"method": "none"}) as llm:
        ours.run(llm, 16, 1)
        entrants = [Entrant(OURS, "", lambda _: ours.run(llm, PROMPT, STEPS))]
        entrants += [entrant(peer, flags) for peer in peers for flags in FLAGS[peer.name].choices]
        series = race(entrants, rounds)
    for phase in get_args(Phase):
        outcome = compare(series, phase)
        speeds = ", ".join(f"{engine} {each:.1f}" for engine, each in outcome.speeds.items())
        print(f"{phase}: {speeds} tokens/s, {outcome.ratio:.2f}x", flush=True)
        yield outcome.ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--ik-llama-cpp", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    options = {"model": args.gguf, "num_threads": args.threads, "max_model_len": 2048}
    options["enable_prefix_caching"] = False
    with tempfile.TemporaryDirectory() as scratch:
        folders = {LLAMA_CPP: args.llama_cpp, IK_LLAMA_CPP: args.ik_llama_cpp}
        peers = [
            Build(n, f.resolve(), args.threads, Path(scratch)) for n, f in folders.items() if f
        ]
        decode, prefill = against_peers(options, peers, args.gguf.resolve(), args.rounds)
    cost = statistics.median(alone.costs_of_four(options, 15))
    print(f"four tokens cost {cost:.2f}x one")
    return int(cost > MOST_COST or decode < LEAST_DECODE or prefill < LEAST_PREFILL)


if __name__ == "__main__":
    sys.exit(main())
