"""A card that computes nothing. It counts what it is asked to do, and takes time over its graphs.

Every token that it gives is 0, so every draft is accepted.
"""

import contextlib
import time
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from triton.runtime.jit import KernelInterface

_KERNELS_OF_A_HEAD = 50  # A graph with more is the target's.


class Times(NamedTuple):
    """In seconds."""

    target_pass: float = 0.0  # on the card
    head_pass: float = 0.0
    driver_call: float = 0.0  # on the host
    triton_launch: float = 0.0


class SimulatedCard:
    """Both a Framework and a Device."""

    name, processors = "simulated", 132

    def __init__(self, times: Times, busy_seconds: np.ndarray | None = None) -> None:
        """Each graph adds its time to `busy_seconds[0]`."""
        self.calls: Counter[str] = Counter()
        self._times, self._idle_from = times, 0.0
        self._busy_seconds = np.zeros(1) if busy_seconds is None else busy_seconds
        self._captured: int | None = None

    @contextlib.contextmanager
    def taking_kernels(self) -> Iterator[None]:
        def launch(*_: object, **__: object) -> None:
            self._call("kernel", self._times.triton_launch)

        with mock.patch.object(KernelInterface, "__getitem__", lambda *_: launch):
            yield

    def allocate(self, size: int) -> Any:
        return types.SimpleNamespace(data_ptr=lambda: 256)

    def run_op(self, *_: object) -> None:
        self._call("kernel", self._times.driver_call)

    def free_memory(self) -> int:
        return 80 << 30

    def pinned(self, size: int) -> np.ndarray:
        return np.zeros(size, np.uint8)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._call("copy", self._times.driver_call)

    def synchronize(self) -> None:
        self.mark()()

    def mark(self) -> Callable[[], None]:
        done_at = self._idle_from

        def wait() -> None:
            self.calls["wait"] += 1
            time.sleep(max(0.0, done_at - time.perf_counter()))

        return wait

    def capture(self, launch: Callable[[], None], load: Callable[[], None]) -> Callable[[], None]:
        self._captured = 0
        launch()
        is_target, self._captured = self._captured > _KERNELS_OF_A_HEAD, None
        seconds = self._times.target_pass if is_target else self._times.head_pass

        def replay() -> None:
            self._call("graph", self._times.driver_call)
            self._idle_from = max(self._idle_from, time.perf_counter()) + seconds
            self._busy_seconds[0] += seconds

        return replay

    def _call(self, kind: str, seconds: float) -> None:
        if self._captured is not None:
            self._captured += 1
            return
        self.calls[kind] += 1
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass
