"""A back end is its memory, its layer ops, its sampling ops and a way to record passes."""

from collections.abc import Callable
from typing import Protocol, cast

from fastdeploy_mtp.backend.layers import LayerOps
from fastdeploy_mtp.backend.memory import Memory
from fastdeploy_mtp.backend.recurrent import RecurrentOps
from fastdeploy_mtp.backend.sampling import SamplingOps
from fastdeploy_mtp.backend.vision import VisionOps
from fastdeploy_mtp.config import DeviceOptions


class Recording(Protocol):
    checks_first_runs: bool
    """Whether a recorded pass is slow the first time that it meets each power of two of tokens.

    If so, the back end also has the methods of Graphs.
    """

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        """Returns a quick way to repeat `run_pass`, as a CUDA graph is.

        `run_pass` may call only the ops of layers, and of those not update_attn_mask_offsets.
        """


class Graphs(Protocol):
    def reserve(self, run_pass: Callable[[], None]) -> None:
        """Allocates the work space that the pass needs, and runs nothing."""

    def end_warm_up(self) -> None:
        """No later run of a pass is checked, so that no request waits for a check."""


def graphs_of(backend: Recording) -> Graphs | None:
    return cast(Graphs, backend) if backend.checks_first_runs else None


class Backend(Memory, LayerOps, RecurrentOps, VisionOps, SamplingOps, Recording, Protocol):
    arithmetic: str
    """Names the kernels in use. All workers of one engine must have the same."""
    defaults: DeviceOptions
    exact: bool
    """Whether a token's bits are independent of the batch, the chunking and the thread count."""

    @property
    def description(self) -> str:
        """For the start-up log."""
