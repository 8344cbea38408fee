"""Rotary position tables."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from fastdeploy_mtp.config import Positive, Size

_KINDS = ("default", "linear", "llama3", "yarn", "longrope")
_POSITIONS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rope:
    """The fields are transformers' `rope_parameters`."""

    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 10000.0
    rope_type: str = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Size = 8192
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # yarn
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    llama_4_scaling_beta: float = 0.0
    # longrope
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    def __post_init__(self) -> None:
        if self.rope_type not in _KINDS:
            raise ValueError(
                f"RoPE type {self.rope_type!r} is not supported, only {', '.join(_KINDS)}"
            )

    def table(self, positions: int, dim: int, max_model_len: int = 0) -> np.ndarray:
        """[positions, dim]: the cosines, then the sines."""
        frequencies = self.rope_theta ** -(np.arange(0, dim, 2) / dim)
        if self.rope_type == "longrope":
            is_long = self.takes_long_factors(max_model_len or positions)
            frequencies /= self.long_factor if is_long else self.short_factor
        else:
            unscaled = self._share_unscaled(frequencies)
            frequencies *= unscaled + (1 - unscaled) / self.factor
        table = np.empty((positions, dim), np.float32)

        def fill(start: int) -> None:
            part = table[start : start + _POSITIONS_AT_ONCE]
            angles = np.outer(start + np.arange(len(part)), frequencies)
            part[:, : dim // 2] = np.cos(angles) * self._amplitude
            part[:, dim // 2 :] = np.sin(angles) * self._amplitude

        with ThreadPoolExecutor() as pool:  # A long context's table would hold up the start.
            list(pool.map(fill, range(0, positions, _POSITIONS_AT_ONCE)))
        return table

    def takes_long_factors(self, max_model_len: int) -> bool:
        """transformers switches in mid-sequence, which would void the keys that are cached."""
        is_long = max_model_len > self.original_max_position_embeddings
        return self.rope_type == "longrope" and is_long

    def sharpening(self, strength: float) -> float:
        """What YaRN multiplies Q and K by, since longer contexts would flatten the attention."""
        return 1 + 0.1 * strength * math.log(max(1, self.factor)) * (self.rope_type == "yarn")

    @property
    def _amplitude(self) -> float:
        if self.rope_type in ("yarn", "longrope") and self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            original = max(2, self.original_max_position_embeddings)
            return math.sqrt(1 + math.log(max(1, self.factor), original))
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
    spans_head: bool = False  # The pairs lie half a head apart, however few of them turn.

    def check_fits(self, head_dim: int) -> None:
        if self.dim % 2 or not 0 < self.dim <= head_dim:
            raise ValueError(f"RoPE cannot turn {self.dim} channels of a head")
        if (rope := self.rope) and rope.rope_type == "longrope":
            lengths = {len(rope.short_factor), len(rope.long_factor)}
            if lengths != {self.dim // 2}:
                raise ValueError(f"short_factor and long_factor need {self.dim // 2} numbers each")

    def table(self, positions: int, max_model_len: int = 0) -> np.ndarray:
        if self.rope:
            return self.rope.table(positions, self.dim, max_model_len)
        return np.tile(np.array([1, 0], np.float32), (positions, 1))

    def query_scales(self, positions: int) -> np.ndarray | None:
        """[positions, 1], for a model that sharpens the attention of late tokens."""
        if not self.rope or not self.rope.llama_4_scaling_beta:
            return None
        spans = np.arange(positions)[:, None] // self.rope.original_max_position_embeddings
        return (1 + self.rope.llama_4_scaling_beta * np.log1p(spans)).astype(np.float32)

    def channel_order(self, head_dim: int, rotates_last: bool = False) -> np.ndarray:
        """For each channel of a head here, the checkpoint's channel that goes there.

        The kernels rotate a head's first channels, and pair the two halves. Other layouts are
        reordered to match while loading, which changes no attention score.
        """
        channels = np.roll(np.arange(head_dim), self.dim if rotates_last else 0)
        if self.interleaved:
            channels[: self.dim] = channels[: self.dim].reshape(-1, 2).T.flatten()
        if self.spans_head:
            is_still = channels % (head_dim // 2) >= self.dim // 2
            return np.argsort(is_still, kind="stable")
        return channels


# One pair of channels is rotated by zero, which is exact. So no back end needs a special case.
NO_ROPE = Rotary(None, 2)
