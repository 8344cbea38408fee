"""Rotary position tables."""

from dataclasses import dataclass

import numpy as np

_KINDS = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Rope:
    rope_theta: float = 10000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        if self.rope_type not in _KINDS:
            raise ValueError(
                f"RoPE type {self.rope_type!r} is not supported, only {', '.join(_KINDS)}"
            )

    def table(self, positions: int, head_dim: int) -> np.ndarray:
        """[positions, head_dim]: the cosines, then the sines."""
        frequencies = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if self.rope_type == "linear":
            frequencies /= self.factor
        elif self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
            span = self.high_freq_factor - self.low_freq_factor
            unscaled = np.clip((turns - self.low_freq_factor) / span, 0, 1)
            frequencies *= unscaled + (1 - unscaled) / self.factor
        angles = np.outer(np.arange(positions), frequencies)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
