"""Weights that were quantised before they came. A back end keeps their codes and scales.

A row is a run of blocks, laid out as in the file. A weight is scale * level - minimum, where the
level is its code, or what a table makes of that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


class BlockType(NamedTuple):
    name: str
    size: int  # in weights
    num_bytes: int
    bits: int  # of a code


# GGUF's types go by its names.
_FIXED = [
    BlockType("Q4_0", 32, 18, 4),
    BlockType("Q4_1", 32, 20, 4),
    BlockType("Q5_0", 32, 22, 5),
    BlockType("Q5_1", 32, 24, 5),
    BlockType("Q8_0", 32, 34, 8),
    BlockType("Q4_K", 256, 144, 4),
    BlockType("Q5_K", 256, 176, 5),
    BlockType("Q6_K", 256, 210, 6),
    BlockType("IQ4_NL", 32, 18, 4),
    BlockType("IQ4_XS", 256, 136, 4),
    BlockType("MXFP4", 32, 17, 4),
    BlockType("MXFP4_PAIRS", 32, 17, 4),  # A byte holds neighbours, as safetensors has them.
]
# These are a float32 scale whose lowest byte is the zero point instead, and then any multiple of 32
# codes in order, a byte's low half first. with_scales() makes them.
_SIZED = [
    BlockType("UINT4", 32, 20, 4),
    BlockType("UINT8", 32, 36, 8),
    BlockType("E4M3", 32, 36, 8),
]
BLOCK_TYPES = {each.name: each for each in _FIXED + _SIZED}


class BadScaleError(ValueError):
    """A block's scale is NaN or infinite."""


class Piece(NamedTuple):
    array: np.ndarray  # often a file's memory. Blocks are uint8 [rows, bytes]
    rows: np.ndarray  # those of them that count

    @classmethod
    def whole(cls, array: np.ndarray) -> "Piece":
        return cls(array, np.arange(len(array)))


@dataclass(frozen=True)
class BlockQuantized:
    """A matrix. Selecting and stacking copy nothing."""

    type: BlockType
    pieces: Sequence[Piece]
    inputs: int
    input_order: np.ndarray | None = None  # the input that each stored column takes, or -1

    @classmethod
    def of(
        cls, type: BlockType, blocks: np.ndarray, inputs: int, input_order: np.ndarray | None = None
    ) -> "BlockQuantized":
        return cls(type, [Piece.whole(blocks)], inputs, input_order)

    def __len__(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def __getitem__(self, rows: slice | np.ndarray) -> "BlockQuantized":
        [(blocks, own)] = self.pieces
        return replace(self, pieces=[Piece(blocks, own[rows])])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def columns(self) -> int:
        """Those that are stored, which may be more than the inputs."""
        return self.pieces[0].array.shape[1] // self.type.num_bytes * self.type.size

    def blocks(self) -> np.ndarray:
        """A copy: [rows, blocks, bytes]."""
        rows = np.concatenate([blocks[rows] for blocks, rows in self.pieces])
        return rows.reshape(len(rows), -1, self.type.num_bytes)

    def with_inputs(self, kept: slice) -> "BlockQuantized":
        """A block is never cut. Its columns that are not kept take no input."""
        start, stop, _ = kept.indices(self.inputs)
        if stop - start == self.inputs:
            return self
        order = np.arange(self.columns) if self.input_order is None else self.input_order
        order = np.where((order >= start) & (order < stop), order - start, -1)
        (size, num_bytes), used = self.type[1:3], np.flatnonzero(order >= 0)
        first, end = used[0] // size, used[-1] // size + 1
        if self.input_order is not None:  # Matrices of one stack must stay alike in width.
            return replace(self, inputs=stop - start, input_order=order)
        pieces = [
            Piece(each[:, first * num_bytes : end * num_bytes], rows) for each, rows in self.pieces
        ]
        order = order[first * size : end * size]
        is_plain = np.array_equal(order[: stop - start], np.arange(stop - start))
        return BlockQuantized(self.type, pieces, stop - start, None if is_plain else order)


def with_scales(
    name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | int = 0
) -> tuple[BlockType, np.ndarray]:
    """Blocks of a sized type. `codes` are uint8 [rows, bytes], and the others [rows, blocks]."""
    bits, (rows, count) = BLOCK_TYPES[name].bits, scales.shape
    if not np.isfinite(scales := scales.astype(np.float32)).all():
        raise BadScaleError
    # fp16 and bf16 leave this byte free. An fp32 scale keeps 16 bits of precision.
    words = (scales.view(np.uint32) + 0x80) >> 8 << 8 | np.asarray(zeros, np.uint32)
    heads = np.ascontiguousarray(words).view(np.uint8).reshape(rows, count, 4)
    blocks = np.concatenate([heads, codes.reshape(rows, count, -1)], 2)
    size = (blocks.shape[2] - 4) * 8 // bits
    return BlockType(name, size, blocks.shape[2], bits), blocks.reshape(rows, -1)
