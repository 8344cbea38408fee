"""A back end is its memory, its layer ops, its sampling ops and a way to record passes."""

from collections.abc import Callable
from typing import Protocol

from fastdeploy_mtp.backend.layers import LayerOps
from fastdeploy_mtp.backend.memory import Memory
from fastdeploy_mtp.backend.recurrent import RecurrentOps
from fastdeploy_mtp.backend.sampling import SamplingOps
from fastdeploy_mtp.backend.vision import VisionOps


class Recording(Protocol):
    checks_first_runs: bool
    """Whether a recorded pass is slow the first time that it meets each power of two of tokens."""

    def record(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        """Returns a quick way to repeat `run_pass`, as a CUDA graph is.

        `run_pass` may call only the ops of layers, and of those not update_attn_mask_offsets.
        """


class Backend(Memory, LayerOps, RecurrentOps, VisionOps, SamplingOps, Recording, Protocol):
    description: str
    """For the start-up log."""
    arithmetic: str
    """Names the kernels in use. All workers of one engine must have the same."""
    exact: bool
    """Whether a token's bits are independent of the batch, the chunking and the thread count."""
