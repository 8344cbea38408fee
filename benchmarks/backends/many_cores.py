"""How finely one stream's step is cut up, for an 8B model with dummy weights.

Each op is timed on this machine's cores. Its tasks and barriers are then counted with as many
threads as a large server has. Target: 32 tasks for every op that takes over 2% of the step.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.backends.shapes import EIGHT_B
from fastdeploy_mtp import host, native
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.worker.warm_up import time_target
from fastdeploy_mtp.worker.worker import Worker
from fastdeploy_mtp_backends.cpu import CpuBackend

LEAST_TASKS, LARGE_SHARE = 32, 0.02


@dataclass
class Op:
    seconds: float = 0.0
    tasks: int = 0
    barriers: int = 0


class CountingBackend(CpuBackend):
    """It records nothing, so that each op of a step passes through _run."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self.ops: defaultdict[str, Op] = defaultdict(Op)

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        return run_pass

    def _record_mask_op(self, inputs: Any, key_ranges: Any) -> Callable[[], None]:
        with mock.patch.object(self, "record", super().record):
            return super()._record_mask_op(inputs, key_ranges)

    def _run(self, name: str, buffers: Sequence[Any], *attributes: Any) -> None:
        replay = super().record(lambda: CpuBackend._run(self, name, buffers, *attributes))
        native.take_job_counts()
        started = time.perf_counter()
        replay()
        seconds, counts = time.perf_counter() - started, native.take_job_counts()
        if name == "fdmtp_linear":
            name += " {1} to {0}".format(*attributes[0])
        op = self.ops[name.removeprefix("fdmtp_")]
        op.seconds += seconds
        op.tasks = max(1, counts.most_chunks)
        op.barriers += counts.barriers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 512, 4096])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = {"model": str(EIGHT_B.write(Path(folder))), "load_format": "dummy"}
        config = EngineConfig.from_options(
            options | {"quantization": "wint8", "speculative_config": {"method": "none"}}
        )
        timed, backend = host.usable_cores(), CountingBackend(config)
        with mock.patch("fastdeploy_mtp.worker.worker.create_backend", lambda _: backend):
            runner = Worker(config).runner

    def step(threads: int, context: int) -> dict[str, Op]:
        native.load().fdmtp_set_threads(threads)
        time_target(runner, 1, context)
        backend.ops.clear()
        time_target(runner, 1, context)
        return {name: replace(op) for name, op in backend.ops.items()}

    is_met = True
    for context in args.contexts:
        times, counts = step(timed, context), step(args.threads, context)
        total = sum(op.seconds for op in times.values())
        print(
            f"\n{context} tokens of context: {sum(op.barriers for op in counts.values())} barriers"
        )
        for name, op in counts.items():
            share = times[name].seconds / total
            is_met &= share <= LARGE_SHARE or op.tasks >= LEAST_TASKS
            print(f"{name:24}{share:7.2%}{op.tasks:7} tasks{op.barriers:5} barriers")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
