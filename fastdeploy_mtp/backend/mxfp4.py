"""MXFP4 weights: 4-bit floats, in groups of 32 that share a power of two."""

from dataclasses import dataclass

import numpy as np

MXFP4_GROUP = 32
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
MXFP4_LEVELS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])


@dataclass(frozen=True)
class Mxfp4:
    """A matrix, as gpt-oss publishes it."""

    blocks: np.ndarray  # uint8 [outputs, groups, 16]: two codes in a byte, low half first
    exponents: np.ndarray  # uint8 [outputs, groups], plus 127

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks), self.blocks.shape[1] * MXFP4_GROUP

    @property
    def pairs(self) -> np.ndarray:
        return self.blocks.reshape(len(self), -1)

    @property
    def scales(self) -> np.ndarray:
        return np.ldexp(np.float32(1), self.exponents.astype(np.int32) - 127)
