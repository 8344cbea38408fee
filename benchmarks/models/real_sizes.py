"""A model of a size that people serve, against llama.cpp and its fork on a GGUF file of it.

It measures one stream without speculation, and what verifying four tokens costs beside one.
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
from benchmarks.peers.peer_flags import FLAGS, IK_LLAMA_CPP, LLAMA_CPP
from benchmarks.peers.turns import OURS, Entrant, Sample, race
from fastdeploy_mtp import LLM
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Moves
from fastdeploy_mtp.worker.warm_up import time_target
from fastdeploy_mtp.worker.worker import Worker

PROMPT, STEPS = 128, 12
# The least ratio of decoding and of prefill, and the most that four tokens may cost.
ON_THE_SAME_FILE, IN_WINT8 = (1.1, 1.2, 1.3), (1.2, 1.2, 1.25)


def speed(samples: list[Sample | None]) -> float:
    return sum(s.tokens for s in samples if s) / sum(s.seconds for s in samples if s)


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
    for phase in ("decode", "prefill"):
        best: dict[str, float] = {}
        for each in series:
            own = speed([getattr(run, phase) for run in each.runs])
            best[each.engine] = max(own, best.get(each.engine, 0))
        speeds = ", ".join(f"{engine} {each:.1f}" for engine, each in best.items())
        ratio = best.pop(OURS) / max(best.values())
        print(f"{phase}: {speeds} tokens/s, {ratio:.2f}x", flush=True)
        yield ratio


def cost_of_four(options: dict[str, Any]) -> float:
    """The dearest case: all three drafts are accepted, and recurrent states then take them in."""
    suffix = {"speculative_config": {"method": "suffix"}}
    runner, ratios = Worker(EngineConfig.from_options(options | suffix)).runner, []
    for _ in range(15):
        verifying, started = time_target(runner, 4, PROMPT), time.perf_counter()
        runner.target.move_kv(Moves(drafts=[(slot, 0) for slot in (1, 2, 3)]))
        ratios.append((verifying + time.perf_counter() - started) / time_target(runner, 1, PROMPT))
    print(f"four tokens cost {statistics.median(ratios):.2f}x one", flush=True)
    return statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--wint8-of", help="a folder for us to serve in wint8, instead of the file")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--ik-llama-cpp", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    options = {"model": args.wint8_of or args.gguf, "quantization": args.wint8_of and "wint8"}
    options |= {"num_threads": args.threads, "enable_prefix_caching": False, "max_model_len": 2048}
    least_decode, least_prefill, most_cost = IN_WINT8 if args.wint8_of else ON_THE_SAME_FILE
    with tempfile.TemporaryDirectory() as scratch:
        folders = {LLAMA_CPP: args.llama_cpp, IK_LLAMA_CPP: args.ik_llama_cpp}
        peers = [
            Build(n, f.resolve(), args.threads, Path(scratch)) for n, f in folders.items() if f
        ]
        decode, prefill = against_peers(options, peers, args.gguf.resolve(), args.rounds)
    return int(
        cost_of_four(options) > most_cost or decode < least_decode or prefill < least_prefill
    )


if __name__ == "__main__":
    sys.exit(main())
