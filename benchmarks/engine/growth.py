"""What ten times the prompt length, the streams or the queue does to a step.

Target: the scheduler's time grows neither with the queue nor with context, within a fifth.
Turnover, in which each stream ends and is replaced, may grow with the prompt but not the queue.
The whole step is timed at the LLM class, and the scheduler alone against results that cost nothing.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.peers.ours import random_prompt
from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.ipc.messages import Pools, Request, RunResult, Sampling, StepResult

STEPS, ROUNDS, MOST_GROWTH = 64, 5, 1.2


class Load(NamedTuple):
    length: int = 400
    streams: int = 3
    queue: int = 100

    def prompts(self) -> list[list[int]]:
        """No two have the same start, so they share no blocks."""
        rest = list(range(101, 100 + self.length))
        return [[100 + index, *rest] for index in range(self.streams + self.queue)]


LOADS = [Load(), Load(length=4000), Load(streams=30), Load(queue=1000)]


def scheduler_seconds(load: Load, max_tokens: int, steps: int) -> float:
    """The mean of the steps after the first, which computes every stream's prompt."""
    rows = load.streams * load.length
    config = EngineConfig("unused", max_num_seqs=load.streams, max_num_batched_tokens=rows)
    scheduler = Scheduler(config, Pools(blocks=4000), max_drafts=16)
    for request_id, prompt in enumerate(load.prompts()):
        scheduler.add(Request(request_id, prompt, Sampling(max_tokens)))
    result, times = StepResult([RunResult([1])] * load.streams), []
    for _ in range(1 + steps):
        started = time.perf_counter()
        scheduler.commit(scheduler.schedule(), result)
        times.append(time.perf_counter() - started)
    return statistics.mean(times[1:])


def medians(measure: Callable[[Load], float], rounds: int) -> list[float]:
    """One for each load. The loads take turns."""
    times = [[measure(load) for load in LOADS] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def step_seconds(llm: LLM, load: Load) -> float:
    params = SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True)
    with contextlib.closing(llm.stream(load.prompts(), params)) as pieces:
        last = (each.metrics for each in pieces if each.prompt_index == load.streams - 1)
        *_, metrics = itertools.islice(last, 1 + STEPS)
    return 1 / metrics.decode_tokens_per_second


def prefill_seconds(llm: LLM, load: Load) -> float:
    prompt, started = random_prompt(load.length), time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization", choices=["wint8", "wint4"])
    args = parser.parse_args()

    options = {"quantization": args.quantization, "speculative_config": {"method": "none"}}
    with contextlib.ExitStack() as stack:
        engines = {
            streams: stack.enter_context(LLM(args.model, max_num_seqs=streams, **options))
            for streams in {load.streams for load in LOADS}
        }
        step = medians(lambda load: step_seconds(engines[load.streams], load), ROUNDS)
        prefills = [prefill_seconds(engines[load.streams], load) for load in LOADS[:2]]
    scheduler = medians(lambda load: scheduler_seconds(load, 1000, STEPS), 10 * ROUNDS)
    turnover = medians(lambda load: scheduler_seconds(load, 1, 3), 10 * ROUNDS)
    for load, whole, *parts in zip(LOADS, step, scheduler, turnover, strict=True):
        alone = "scheduler {:.0f} µs, turnover {:.0f} µs".format(*(x * 1e6 for x in parts))
        print(f"{load}: step {whole * 1e3:.1f} ms, {alone}")
    print(f"prefill: {prefills[0]:.2f} s and, at ten times the length, {prefills[1]:.2f} s")
    growth = scheduler[1] / scheduler[0], scheduler[3] / scheduler[0], turnover[3] / turnover[0]
    return int(max(growth) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
