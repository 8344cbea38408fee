"""The figures that need no peer. Each function returns one for every round."""

import subprocess
import sys
import time

from benchmarks.peers import ours, timed_backend
from benchmarks.peers.setting import Setting
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.worker.warm_up import time_target
from fastdeploy_mtp.worker.worker import Worker

_CONTEXT = 128


def four_rows(setting: Setting) -> list[float]:
    """The target's part of a step, in one process: building rows, the pass, sampling, verifying."""
    options = setting.options | {"speculative_config": {"method": "suffix"}}
    runner = Worker(EngineConfig.from_options(options)).runner
    return [time_target(runner, 4, _CONTEXT) / time_target(runner, 1, _CONTEXT) for _ in range(101)]


def outside_kernels(setting: Setting) -> list[float]:
    shares = []
    with (
        timed_backend.installed(setting.tools.scratch) as kernel_seconds,
        setting.llm(backend="timed") as llm,
    ):
        for _ in range(7):
            before, started = kernel_seconds[0], time.perf_counter()
            ours.decode(llm, [ours.random_prompt(1)], 128)
            shares.append(1 - float(kernel_seconds[0] - before) / (time.perf_counter() - started))
    return shares


def start(setting: Setting) -> list[float]:
    """From launching the command to the first byte of its answer."""
    command = [sys.executable, "-m", "fastdeploy_mtp", "chat", "--model", setting.model]
    command += [*setting.flags, "--temperature", "0", "--max-tokens", "1", "Hi"]
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet) as chat:
            assert chat.stdout
            if not chat.stdout.read(1):
                raise RuntimeError(f"{' '.join(command)} gave no answer")
            seconds.append(time.perf_counter() - started)
            chat.stdout.read()
    return seconds
