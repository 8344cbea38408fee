"""The ops that only image encoders use. They take rows as those in layers.py do."""

from typing import Protocol

from fastdeploy_mtp.backend.layers import Norm
from fastdeploy_mtp.backend.memory import Buffer


class VisionOps(Protocol):
    def layer_norm(self, count: Buffer, x: Buffer, norm: Norm, bias: Buffer, out: Buffer) -> None:
        """The RMS norm of each row less its mean, plus the bias. `out` may be x."""

    def gelu(self, count: Buffer, x: Buffer, approximate: bool) -> None:
        """In place. The approximation is that with tanh."""

    def clamp(self, count: Buffer, x: Buffer, bounds: Buffer, out: Buffer) -> None:
        """Keeps column j within bounds[0, j] and bounds[1, j]. `out` may be x."""
