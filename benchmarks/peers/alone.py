"""The figures that need no peer. Each function returns one for every round."""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

from benchmarks.peers import ours, timed_backend
from benchmarks.peers.setting import Setting
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Moves
from fastdeploy_mtp.worker.warm_up import time_target
from fastdeploy_mtp.worker.worker import Worker
from fastdeploy_mtp_backends.cpu_weight_cache import FOLDER_VARIABLE, SIZE_VARIABLE

_CONTEXT = 128
_SECONDS_TO_FILL_CACHE = 30


def costs_of_four(options: dict[str, Any], rounds: int) -> list[float]:
    """The target's part of a step. All three drafts are accepted, which is the dearest case."""
    suffix = {"speculative_config": {"method": "suffix"}}
    runner, ratios = Worker(EngineConfig.from_options(options | suffix)).runner, []
    for _ in range(rounds):
        verifying, started = time_target(runner, 4, _CONTEXT), time.perf_counter()
        runner.target.move_kv(Moves(drafts=[(slot, 0) for slot in (1, 2, 3)]))
        verifying += time.perf_counter() - started
        ratios.append(verifying / time_target(runner, 1, _CONTEXT))
    return ratios


def four_rows(setting: Setting) -> list[float]:
    return costs_of_four(setting.options, setting.model.workload.four_rows)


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
    """With the model's files cached by the system, and no packed weights on disk."""
    return [_time_to_first_token(setting, {SIZE_VARIABLE: "0"}) for _ in range(4)][1:]


def later_start(setting: Setting) -> list[float]:
    with tempfile.TemporaryDirectory(dir=setting.tools.ggufs) as folder:
        cache = {FOLDER_VARIABLE: folder, SIZE_VARIABLE: ""}
        with mock.patch.dict(os.environ, cache), setting.llm():
            time.sleep(_SECONDS_TO_FILL_CACHE)
        os.sync()
        return [_time_to_first_token(setting, cache) for _ in range(3)]


def _time_to_first_token(setting: Setting, environment: dict[str, str]) -> float:
    """From launching the command."""
    command = [sys.executable, "-m", "fastdeploy_mtp", "chat", "--model", setting.source]
    command += [*setting.flags, "--temperature", "0", "--max-tokens", "1", "Hi"]
    started, quiet = time.perf_counter(), subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, env=os.environ | environment
    ) as chat:
        assert chat.stdout
        if not chat.stdout.read(1):
            raise RuntimeError(f"{' '.join(command)} gave no answer")
        seconds = time.perf_counter() - started
        chat.stdout.read()
    return seconds
