"""What ten times the prompt length, the streams or the queue does to a step.

Target: the scheduler's time grows neither with the queue nor with context, within a fifth.
The whole step is timed at the LLM class, and the scheduler alone against results that cost nothing.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import time
from typing import NamedTuple

from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.ipc.messages import Request, RunResult, Sampling, StepResult

STEPS, ROUNDS, MOST_GROWTH = 64, 5, 1.2


class Load(NamedTuple):
    length: int = 400
    streams: int = 3
    queue: int = 100

    def prompts(self) -> list[list[int]]:
        """The streams share a prompt, so that it is computed once."""
        return [list(range(100, 100 + self.length))] * (self.streams + self.queue)


LOADS = [Load(), Load(length=4000), Load(streams=30), Load(queue=1000)]


def scheduler_seconds(load: Load) -> float:
    config = EngineConfig("unused", max_num_seqs=load.streams)
    scheduler = Scheduler(config, num_blocks=4000, max_drafts=16)
    times: list[float] = []
    for request_id, prompt in enumerate(load.prompts()):
        scheduler.add(Request(request_id, prompt, Sampling(1000)))
    while len(times) < STEPS:
        started = time.perf_counter()
        plan = scheduler.schedule()
        ends = (run.start + run.num_tokens for run in plan.runs)
        results = [RunResult([1] * (end >= load.length)) for end in ends]
        deltas = scheduler.commit(plan, StepResult(results))
        if len(deltas) == load.streams and not plan.admitted:
            times.append(time.perf_counter() - started)
    return statistics.mean(times)


def step_seconds(llm: LLM, load: Load) -> float:
    params = SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True)
    with contextlib.closing(llm.stream(load.prompts(), params)) as pieces:
        last = (each.metrics for each in pieces if each.prompt_index == load.streams - 1)
        *_, metrics = itertools.islice(last, 1 + STEPS)
    return 1 / metrics.decode_tokens_per_second


def prefill_seconds(llm: LLM, load: Load) -> float:
    prompt, started = random.choices(range(100, 20_000), k=load.length), time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    args = parser.parse_args()

    options = {"quantization": args.quantization, "speculative_config": {"method": "none"}}
    with contextlib.ExitStack() as stack:
        engines = {
            streams: stack.enter_context(LLM(args.model, max_num_seqs=streams, **options))
            for streams in {load.streams for load in LOADS}
        }
        steps = [[step_seconds(engines[x.streams], x) for x in LOADS] for _ in range(ROUNDS)]
        prefills = [prefill_seconds(engines[load.streams], load) for load in LOADS[:2]]
    alone = [[scheduler_seconds(load) for load in LOADS] for _ in range(10 * ROUNDS)]
    step, scheduler = ([*map(statistics.median, zip(*x, strict=True))] for x in (steps, alone))
    for load, whole, part in zip(LOADS, step, scheduler, strict=True):
        print(f"{load}: step {whole * 1e3:.1f} ms, scheduler {part * 1e6:.0f} µs")
    print(f"prefill: {prefills[0]:.2f} s and, at ten times the length, {prefills[1]:.2f} s")
    return int(max(scheduler[1], scheduler[3]) > MOST_GROWTH * scheduler[0])


if __name__ == "__main__":
    sys.exit(main())
