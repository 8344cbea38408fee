"""Rotary position tables."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

_KINDS = ("default", "linear", "llama3", "yarn")
_Positive = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Rope:
    """The fields are transformers' `rope_parameters`."""

    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 10000.0
    rope_type: str = "default"
    factor: _Positive = 1.0
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)] = 8192
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # yarn
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        if self.rope_type not in _KINDS:
            raise ValueError(
                f"RoPE type {self.rope_type!r} is not supported, only {', '.join(_KINDS)}"
            )

    def table(self, positions: int, dim: int) -> np.ndarray:
        """[positions, dim]: the cosines, then the sines."""
        frequencies = self.rope_theta ** -(np.arange(0, dim, 2) / dim)
        unscaled = self._share_unscaled(frequencies)
        frequencies *= unscaled + (1 - unscaled) / self.factor
        table = np.empty((positions, dim), np.float32)
        angles = np.outer(np.arange(positions), frequencies)
        table[:, : dim // 2] = np.cos(angles) * self._amplitude
        table[:, dim // 2 :] = np.sin(angles) * self._amplitude
        return table

    def sharpening(self, strength: float) -> float:
        """What YaRN multiplies Q and K by, since longer contexts would flatten the attention."""
        return 1 + 0.1 * strength * math.log(max(1, self.factor)) * (self.rope_type == "yarn")

    @property
    def _amplitude(self) -> float:
        if self.rope_type == "yarn" and self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)

    def _share_unscaled(self, frequencies: np.ndarray) -> np.ndarray | float:
        """Channels that turn often within the original context keep their speed."""
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        if self.rope_type == "llama3":
            span = self.high_freq_factor - self.low_freq_factor
            return np.clip((turns - self.low_freq_factor) / span, 0, 1)
        if self.rope_type == "yarn":
            pairs = len(frequencies)
            betas = self.beta_fast, self.beta_slow
            first, last = (pairs * math.log(turns[0] / beta, self.rope_theta) for beta in betas)
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            return 1 - np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return float(self.rope_type == "default")


@dataclass(frozen=True)
class Rotary:
    """How one layer applies RoPE to each head of Q and K."""

    rope: Rope | None
    dim: int  # How many of a head's channels are rotated.
    interleaved: bool = False  # Neighbouring channels form the pairs, not the two halves.

    def check_fits(self, head_dim: int) -> None:
        if self.dim % 2 or not 0 < self.dim <= head_dim:
            raise ValueError(f"RoPE cannot turn {self.dim} channels of a head")

    def table(self, positions: int) -> np.ndarray:
        if self.rope:
            return self.rope.table(positions, self.dim)
        return np.tile(np.array([1, 0], np.float32), (positions, 1))

    def channel_order(self, head_dim: int, rotates_last: bool = False) -> np.ndarray:
        """For each channel of a head here, the checkpoint's channel that goes there.

        The kernels rotate a head's first channels, and pair the two halves. Other layouts are
        reordered to match while loading, which changes no attention score.
        """
        channels = np.roll(np.arange(head_dim), self.dim if rotates_last else 0)
        if self.interleaved:
            channels[: self.dim] = channels[: self.dim].reshape(-1, 2).T.flatten()
        return channels


# One pair of channels is rotated by zero, which is exact. So no back end needs a special case.
NO_ROPE = Rotary(None, 2)
