"""Reads a layer's weights from a checkpoint, cuts out this rank's part, and packs it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import Activation, Backend, Matrix, Weight
from fastdeploy_mtp.backend.mxfp4 import MXFP4_GROUP, Mxfp4
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.models.sharding import Ranks, Shard
from fastdeploy_mtp.quantization.settings import Precision

_ALL = slice(None)


class Projection(NamedTuple):
    name: str
    outputs: int
    head_order: np.ndarray | None = None  # rearranges each head's outputs
    kept: slice = _ALL  # this worker's outputs


@dataclass(frozen=True)
class WeightLoader:
    backend: Backend
    checkpoint: Checkpoint
    hidden_size: int
    precision: Precision
    ranks: Ranks | None = None

    @property
    def shard(self) -> Shard:
        return self.ranks.shard if self.ranks else Shard()

    def gain(self, name: str, size: int) -> np.ndarray:
        return self.floats(f"{name}.weight", size)

    def floats(self, name: str, *shape: int) -> np.ndarray:
        return self.checkpoint.tensor(name, *shape).astype(np.float32)

    def is_mxfp4(self, name: str) -> bool:
        return f"{name}.blocks" in self.checkpoint.tensors

    def weight(
        self, parts: Sequence[Projection], inputs: int, kept_inputs: slice = _ALL
    ) -> np.ndarray:
        read = self.checkpoint.weight
        whole = (read(f"{part.name}.weight", part.outputs, inputs) for part in parts)
        return _stack(parts, [each[:, kept_inputs] for each in whole])

    def weight_as_stored(
        self, parts: Sequence[Projection], inputs: int, kept_inputs: slice = _ALL
    ) -> Weight:
        """MXFP4 stays packed, and can be cut only between its groups."""
        if not self.is_mxfp4(parts[0].name):
            return self.weight(parts, inputs, kept_inputs)
        start, stop, _ = kept_inputs.indices(inputs)
        kept, groups = slice(start // MXFP4_GROUP, stop // MXFP4_GROUP), inputs / MXFP4_GROUP
        if not groups.is_integer():
            raise InputError(f"{parts[0].name} is MXFP4, which cannot have {inputs} inputs")

        def read(suffix: str, *group_shape: int) -> np.ndarray:
            tensor = functools.partial(self.checkpoint.tensor, dtypes=("U8",))
            whole = (
                tensor(f"{p.name}.{suffix}", p.outputs, int(groups), *group_shape) for p in parts
            )
            return _stack(parts, [each[:, kept] for each in whole])

        return Mxfp4(read("blocks", MXFP4_GROUP // 2), read("scales"))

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
        return self.backend.matrix(
            self.weight(parts, inputs, kept_inputs),
            bits=self.precision.fine if is_sensitive else self.precision.dense,
            gated=gated,
            bias=self.bias(parts, kept_inputs) if bias else None,
        )


def _stack(parts: Sequence[Projection], arrays: list[np.ndarray]) -> np.ndarray:
    for index, (_, outputs, order, kept) in enumerate(parts):
        rows: slice | np.ndarray = kept
        if order is not None and (np.diff(order) != 1).any():
            rows = np.arange(outputs).reshape(-1, len(order))[:, order].ravel()[kept]
        arrays[index] = arrays[index][rows]
    if len(arrays) == 1:
        return arrays[0]
    same_dtype = len({array.dtype for array in arrays}) == 1
    return np.concatenate(arrays if same_dtype else [each.astype(np.float32) for each in arrays])
