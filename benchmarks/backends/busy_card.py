"""How much of the time a simulated card is busy, behind the real engine and its processes.

The model has 36 layers. Its pass takes 5 ms, and its MTP head's 0.5 ms. The host also spends 10 us
on each call to the driver, and 25 us on each Triton kernel outside a graph. Target: 95%.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import plugin
from benchmarks.backends.shapes import NARROW
from benchmarks.backends.simulated_card import SimulatedCard, Times
from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp_backends.cuda.async_ops import AsyncCudaBackend

_VARIABLE, _TARGET, _STEPS = "BUSY_SECONDS_FILE", 0.95, 400
_SPECULATION: dict[str, dict[str, Any]] = {
    "plain": {"method": "none"},
    "3 MTP drafts": {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False},
    "the default, up to 4 drafts": {"num_speculative_tokens": 4},
}
_patches = contextlib.ExitStack()


def create(config: EngineConfig) -> AsyncCudaBackend:
    busy_seconds = np.memmap(os.environ[_VARIABLE], np.float64)
    card = SimulatedCard(Times(5e-3, 5e-4, 1e-5, 2.5e-5), busy_seconds)
    _patches.enter_context(card.taking_kernels())
    (backend := AsyncCudaBackend(card, card)).end_warm_up()  # There are no results to compare.
    return backend


def busy_share(llm: LLM, busy_seconds: np.ndarray, streams: int) -> float:
    """Over steps in which every stream decodes."""
    params = SamplingParams(temperature=0.7, top_p=0.9, max_tokens=8000, ignore_eos=True)
    marks = []
    with contextlib.closing(llm.stream([[1, 2, 3]] * streams, params)) as pieces:
        for index, _ in enumerate(pieces):
            if index in (20 * streams, (20 + _STEPS) * streams):
                marks.append(np.array([busy_seconds[0], time.perf_counter()]))
            if len(marks) == 2:
                break
    busy, seconds = marks[1] - marks[0]
    return busy / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=32)
    streams, is_missed = parser.parse_args().streams, False
    with (
        tempfile.TemporaryDirectory() as name,
        plugin.installed(folder := Path(name), "simulated", f"{__spec__.name}:create"),
        mock.patch.dict(os.environ, {_VARIABLE: str(folder / "seconds")}),
    ):
        busy_seconds = np.memmap(folder / "seconds", np.float64, "w+", shape=1)
        model = NARROW.write(folder / "model")
        for label, speculation in _SPECULATION.items():
            options = {
                "backend": "simulated",
                "load_format": "dummy",
                "speculative_config": speculation,
            }
            shares = []
            for is_async in (False, True):
                with LLM(model, **options, async_scheduling=is_async) as llm:
                    shares.append(busy_share(llm, busy_seconds, streams))
            print(f"{label}: {shares[1]:.1%} busy, and {shares[0]:.1%} without async scheduling")
            is_missed |= shares[1] < _TARGET
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
