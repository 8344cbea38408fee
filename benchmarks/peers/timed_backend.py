"""The CPU back end, adding the time of its kernels to a file that the benchmark reads."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import plugin
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp_backends.cpu import CpuBackend

_VARIABLE = "KERNEL_SECONDS_FILE"


class TimedBackend(CpuBackend):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._seconds = np.memmap(os.environ[_VARIABLE], np.float64).data

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        """A step reaches the kernels only through recordings."""
        replay = super().record(run_pass)

        def timed() -> None:
            started = time.perf_counter()
            replay()
            self._seconds[0] += time.perf_counter() - started  # type: ignore[call-overload]

        return timed


@contextlib.contextmanager
def installed(folder: Path) -> Iterator[np.ndarray]:
    """Makes it the plug-in `timed` for new engines, and yields their running total."""
    with (
        plugin.installed(folder, "timed", f"{__name__}:TimedBackend"),
        mock.patch.dict(os.environ, {_VARIABLE: str(folder / "seconds")}),
    ):
        yield np.memmap(folder / "seconds", np.float64, "w+", shape=1)
