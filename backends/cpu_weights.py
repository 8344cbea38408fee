"""Quantises and packs matrices for the CPU kernels, on the kernels' threads."""

import ctypes
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle

from fastdeploy_mtp import native
from fastdeploy_mtp.backend import Activation, Weight
from fastdeploy_mtp.backend.blocks import BLOCK_TYPES, BadScaleError, BlockQuantized, Piece
from fastdeploy_mtp.backend.stacked_rows import NotFiniteError, StackedRows

from .cpu_memory import Arenas, SharedBuffer
from .cpu_weight_cache import open_weight_cache

_COMPACT_BF16_BITS = 12  # the lossless format of custom_ops/cpu/kernels/compact.h
_BLOCK_BITS = 0  # as in custom_ops/cpu/kernels/kernels.h
_FLOAT_TYPES = ["float32", "bfloat16", "float16"]  # in the order of enum FloatType there
_ARENA_BYTES = 64 << 20


@dataclass(frozen=True)
class Packed:
    """Matrices in the kernels' own layout, with the numbers that describe them."""

    memory: SharedBuffer
    shape: list[int]


def _readable(piece: Piece) -> Piece:
    """The kernels take three types of floats, in rows that may be any distance apart."""
    array = piece.array
    if array.dtype.name not in _FLOAT_TYPES:
        array = array.astype(np.float32)
    is_dense = array.strides[1] == array.itemsize
    return Piece(array if is_dense else np.ascontiguousarray(array), piece.rows)


def _matrix_shape(weight: Weight | StackedRows, bits: int, gated: Activation | None) -> list[int]:
    """The fields of MatrixShape in custom_ops/cpu/kernels/kernels.h."""
    (outputs, inputs), blocks = weight.shape, [0] * 4
    if isinstance(weight, BlockQuantized):
        bits, number = _BLOCK_BITS, list(BLOCK_TYPES).index(weight.type.name)
        blocks = [number, weight.type.size, weight.columns, int(weight.input_order is not None)]
    is_gated = int(bool(gated))
    return [outputs >> is_gated, inputs, bits, is_gated, gated.value if gated else 0, *blocks]


def _origin(weight: Weight | StackedRows) -> bytes:
    return weight.origin if isinstance(weight, StackedRows) else b""


class WeightPacker:
    def __init__(self, isa: int, threads: int) -> None:
        self.cache = open_weight_cache(threads)
        self._isa, self._arenas, self.weight_bytes = isa, Arenas(_ARENA_BYTES, 64), 0

    def matrix(
        self,
        weight: Weight | StackedRows,
        bits: int,
        gated: Activation | None,
        bias: np.ndarray | None,
    ) -> Packed:
        if bits == 16 and not isinstance(weight, BlockQuantized):
            rest, weight_bytes = self._arenas.rest, self.weight_bytes
            packed = self._reserve(_matrix_shape(weight, _COMPACT_BF16_BITS, gated), 1)
            if self._pack(packed, 0, weight, bias):
                return packed
            self._arenas.rest, self.weight_bytes = rest, weight_bytes
        return self.stack([weight], 1, bits, gated, None if bias is None else bias[None])

    def stack(
        self,
        weights: Iterable[Weight | StackedRows],
        size: int,
        bits: int,
        gated: Activation | None,
        biases: np.ndarray | None,
    ) -> Packed:
        remaining = iter(weights)
        first = next(remaining)
        shape, weights = _matrix_shape(first, bits, gated), itertools.chain([first], remaining)
        path = None
        if _origin(first):
            weights = list(weights)  # They hold no values yet.
            path = self._cache_path(weights, shape, biases)
        if self.cache and path:
            memory = self.cache.read(path, self._bytes(shape, size))
            if memory is not None:
                return self._count(memory, shape, size)
        packed = self._reserve(shape, size)
        for index, weight in enumerate(weights):
            assert _matrix_shape(weight, bits, gated) == shape
            if not self._pack(packed, index, weight, None if biases is None else biases[index]):
                raise BadScaleError if isinstance(weight, BlockQuantized) else NotFiniteError
        if self.cache and path:
            self.cache.write_later(path, packed.memory.array.ravel())
        return packed

    def _cache_path(
        self, weights: list[Weight | StackedRows], shape: list[int], biases: np.ndarray | None
    ) -> Path | None:
        """None unless every matrix of the stack has an origin."""
        if not (self.cache and all(origins := [_origin(each) for each in weights])):
            return None
        of_biases = b"" if biases is None else biases.astype(np.float32).tobytes()
        return self.cache.path_of(b"".join([*origins, f"{self._isa} {shape}".encode(), of_biases]))

    def _bytes(self, shape: list[int], stack_size: int) -> int:
        numbers = (ctypes.c_int * len(shape))(*shape)
        return stack_size * native.load().fdmtp_matrix_bytes(self._isa, numbers)

    def _reserve(self, shape: list[int], stack_size: int) -> Packed:
        return self._count(self._arenas.take(self._bytes(shape, stack_size)), shape, stack_size)

    def _count(self, memory: np.ndarray, shape: list[int], stack_size: int) -> Packed:
        self.weight_bytes += len(memory)
        return Packed(SharedBuffer(memory.reshape(stack_size, -1)), shape)

    def _pack(
        self, packed: Packed, index: int, weight: Weight | StackedRows, bias: np.ndarray | None
    ) -> bool:
        must_be_finite = isinstance(weight, StackedRows)
        if isinstance(weight, np.ndarray):
            weight = StackedRows.of(weight)
        if isinstance(weight, BlockQuantized):
            pieces, float_type, order = weight.pieces, 0, weight.input_order
        else:
            pieces, order = [_readable(piece) for piece in weight.read()], None
            float_type = _FLOAT_TYPES.index(pieces[0].array.dtype.name)
        addresses = [array.ctypes.data + array.strides[0] * rows for array, rows in pieces]
        source = SharedBuffer(np.concatenate(addresses, dtype=np.int64))
        target, fits = SharedBuffer(packed.memory.array[index]), SharedBuffer(np.zeros(1, bool))
        biases = None if bias is None else paddle.to_tensor(bias.astype(np.float32), place="cpu")
        order = None if order is None else paddle.to_tensor(order.astype(np.int32), place="cpu")
        tensors = target.tensor, fits.tensor, source.tensor, biases, order
        native.run_op(
            "fdmtp_pack_matrix", *tensors, self._isa, packed.shape, float_type, must_be_finite
        )
        return bool(fits.array[0])
