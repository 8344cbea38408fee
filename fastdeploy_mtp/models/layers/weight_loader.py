"""Reads a layer's weights from a checkpoint, cuts out this rank's part, and packs it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from fastdeploy_mtp.backend import Activation, Backend, Matrix, MatrixStack, Weight
from fastdeploy_mtp.backend.blocks import Piece
from fastdeploy_mtp.backend.stacked_rows import NotFiniteError, StackedRows, TakesStackedRows
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.stored_tensor import BlockFormat, StoredTensor
from fastdeploy_mtp.models.sharding import Ranks, Shard
from fastdeploy_mtp.quantization.settings import Precision

_ALL = slice(None)
_LEAST_CACHED_WEIGHTS = 10**9  # Fewer are quantised in under a second.


class Projection(NamedTuple):
    name: str
    outputs: int
    head_order: np.ndarray | None = None  # rearranges each head's outputs
    kept: slice | np.ndarray = _ALL  # this worker's outputs

    @property
    def rows(self) -> slice | np.ndarray:
        order = self.head_order
        if order is None or (np.diff(order) == 1).all():
            return self.kept
        return np.arange(self.outputs).reshape(-1, len(order))[:, order].ravel()[self.kept]


@dataclass(frozen=True)
class WeightLoader:
    """Weights that come quantised keep their codes. `precision` is for the others."""

    backend: Backend
    checkpoint: Checkpoint
    hidden_size: int
    precision: Precision
    ranks: Ranks | None = None
    keeps_fp8: bool = False

    @property
    def shard(self) -> Shard:
        return self.ranks.shard if self.ranks else Shard()

    def gain(self, name: str, size: int) -> np.ndarray:
        return self.floats(f"{name}.weight", size)

    def floats(self, name: str, *shape: int) -> np.ndarray:
        return self.checkpoint.tensor(name, *shape).astype(np.float32)

    def weight(
        self, parts: Sequence[Projection], inputs: int, kept_inputs: slice = _ALL
    ) -> np.ndarray:
        """As floats, however it is stored."""
        read = self.checkpoint.weight
        whole = (read(f"{part.name}.weight", part.outputs, inputs) for part in parts)
        return _stack(parts, [each[:, kept_inputs] for each in whole])

    def bias(self, parts: Sequence[Projection], kept_inputs: slice = _ALL) -> np.ndarray | None:
        biases = [self.checkpoint.tensor(f"{part.name}.bias", part.outputs) for part in parts]
        # Ranks that share out the inputs add up their results, which must hold one bias.
        return None if kept_inputs.start else _stack(parts, biases)

    def matrix(
        self,
        parts: Sequence[Projection],
        inputs: int,
        bias: bool = False,
        gated: Activation | None = None,
        kept_inputs: slice = _ALL,
        is_sensitive: bool = False,
    ) -> Matrix:
        """Stacks the projections into one matrix."""
        bits = self._bits(parts, self.precision.fine if is_sensitive else self.precision.dense)
        weight = self._codes_or_floats(parts, inputs, kept_inputs, bits)
        biases = self.bias(parts, kept_inputs) if bias else None
        with self._naming_damage(parts):
            return self.backend.matrix(weight, bits=bits, gated=gated, bias=biases)

    def matrices(
        self, parts: Sequence[Projection], inputs: int, bias: bool
    ) -> list[tuple[Matrix, int]]:
        """One for each run of projections whose codes can be stacked, with its first output."""
        found, first = [], 0
        for _, run in itertools.groupby(parts, self._format):
            found.append((self.matrix(own := list(run), inputs, bias), first))
            first += sum(len(np.arange(part.outputs)[part.kept]) for part in own)
        return found

    def experts(
        self,
        experts: Sequence[Sequence[Projection]],
        inputs: int,
        bias: bool,
        gated: Activation | None = None,
        kept_inputs: slice = _ALL,
    ) -> MatrixStack:
        parts = [part for expert in experts for part in expert]
        # Experts may each have an order of inputs, but must agree in all else.
        kinds = {each and (each.layout, bool(each.order)) for each in map(self._format, parts)}
        is_uniform = len(kinds) == 1 and all(
            len(set(map(self._format, each))) == 1 for each in experts
        )
        bits = self._bits(parts, self.precision.experts)
        read = functools.partial(self._codes_or_floats, bits=bits) if is_uniform else self.weight
        biases = [self.bias(expert, kept_inputs) for expert in experts if bias]
        with self._naming_damage(parts):
            return self.backend.matrix_stack(
                (read(expert, inputs, kept_inputs) for expert in experts),
                len(experts),
                bits=bits,
                gated=gated,
                biases=np.array(biases) if bias and not kept_inputs.start else None,
            )

    @contextlib.contextmanager
    def _naming_damage(self, parts: Sequence[Projection]) -> Iterator[None]:
        try:
            with self._stored(parts[0]).naming_bad_scales():
                yield
        except NotFiniteError:
            for part in parts:
                self.checkpoint.check(f"{part.name}.weight")
            raise

    def _stored(self, part: Projection) -> StoredTensor:
        return self.checkpoint.find(f"{part.name}.weight")

    def _format(self, part: Projection) -> BlockFormat | None:
        stored = self._stored(part)
        if stored.dtype == "F8_E4M3" and self.keeps_fp8:
            return BlockFormat(stored.dtype)
        return stored.block_format

    def _bits(self, parts: Sequence[Projection], of_floats: int) -> int:
        """Codes that cannot be kept are widened to 8 bits."""
        return 8 if any(self._stored(part).is_quantized for part in parts) else of_floats

    def _codes_or_floats(
        self, parts: Sequence[Projection], inputs: int, kept_inputs: slice, bits: int
    ) -> Weight:
        formats = set(map(self._format, parts))
        if len(formats) > 1 or None in formats:
            if not isinstance(self.backend, TakesStackedRows):
                return self.weight(parts, inputs, kept_inputs)
            is_cached = self._is_worth_caching and self.backend.caches_weights(bits)
            return cast(Weight, self._stacked_rows(parts, inputs, kept_inputs, is_cached))
        read = self.checkpoint.packed
        packed = [read(f"{part.name}.weight", part.outputs, inputs)[part.rows] for part in parts]
        pieces = [piece for each in packed for piece in each.pieces]
        return replace(packed[0], pieces=pieces).with_inputs(kept_inputs)

    def _stacked_rows(
        self, parts: Sequence[Projection], inputs: int, kept_inputs: slice, is_cached: bool
    ) -> StackedRows:
        find = self.checkpoint.unchecked_weight
        readers = [find(f"{part.name}.weight", part.outputs, inputs) for part in parts]
        rows = [np.arange(part.outputs)[part.rows] for part in parts]

        def read() -> list[Piece]:
            whole = [each() for each in readers]
            arrays = _in_one_dtype([each.array[:, kept_inputs] for each in whole])
            return [
                Piece(array, each.rows[own])
                for array, each, own in zip(arrays, whole, rows, strict=True)
            ]

        origin = b""
        # Before mapping, or a file that is replaced meanwhile would name the old one's values.
        if is_cached and all(own := [self._stored(part).origin() for part in parts]):
            origin = repr((kept_inputs, own)).encode() + b"|".join(each.tobytes() for each in rows)
        return StackedRows((sum(map(len, rows)), len(range(inputs)[kept_inputs])), read, origin)

    @functools.cached_property
    def _is_worth_caching(self) -> bool:
        return self.checkpoint.size >= _LEAST_CACHED_WEIGHTS


def _in_one_dtype(arrays: list[np.ndarray]) -> list[np.ndarray]:
    is_uniform = len({array.dtype for array in arrays}) == 1
    return arrays if is_uniform else [array.astype(np.float32) for array in arrays]


def _stack(parts: Sequence[Projection], whole: list[np.ndarray]) -> np.ndarray:
    arrays = [array[part.rows] for part, array in zip(parts, whole, strict=True)]
    return arrays[0] if len(arrays) == 1 else np.concatenate(_in_one_dtype(arrays))
