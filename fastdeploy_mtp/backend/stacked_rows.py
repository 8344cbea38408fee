"""A matrix of floats that a back end reads where it lies, so that loading passes over it once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from fastdeploy_mtp.backend.blocks import Piece


class NotFiniteError(ValueError):
    """A weight is NaN or infinite."""


@dataclass(frozen=True)
class StackedRows:
    """Its pieces have one dtype and one width. No one has checked yet that they are finite."""

    shape: tuple[int, int]
    read: Callable[[], Sequence[Piece]]  # It may have to copy, which a cached matrix is spared.
    origin: bytes = b""  # Equal only for equal values. With it, the result is cached.

    @classmethod
    def of(cls, array: np.ndarray) -> "StackedRows":
        return cls((len(array), array.shape[1]), lambda: [Piece.whole(array)])


@runtime_checkable
class TakesStackedRows(Protocol):
    """Such a back end gets StackedRows in place of arrays, and may raise NotFiniteError."""

    def caches_weights(self, bits: int) -> bool:
        """Whether it has a use for the origin of a matrix that is packed in these bits."""
