"""A matrix of floats that a back end reads where it lies, so that loading passes over it once.

Only a back end with `takes_stacked_rows` gets one in place of an array. It raises NotFiniteError.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fastdeploy_mtp.backend.blocks import Piece


class NotFiniteError(ValueError):
    """A weight is NaN or infinite."""


@dataclass(frozen=True)
class StackedRows:
    """Its pieces have one dtype and one width. No one has checked yet that they are finite."""

    pieces: Sequence[Piece]
    origin: bytes | None = None  # Equal only for equal values. With it, the result may be cached.

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(rows) for _, rows in self.pieces), self.pieces[0].array.shape[1]
