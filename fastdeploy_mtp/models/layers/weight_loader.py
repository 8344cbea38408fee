"""Reads a layer's weights from a checkpoint, cuts out this rank's part, and packs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import Backend, Matrix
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
        return self.checkpoint.tensor(f"{name}.weight", size).astype(np.float32)

    def weight(
        self, parts: Sequence[Projection], inputs: int, kept_inputs: slice = _ALL
    ) -> np.ndarray:
        read = self.checkpoint.weight
        whole = (read(f"{part.name}.weight", part.outputs, inputs) for part in parts)
        return _stack(parts, [each[:, kept_inputs] for each in whole])

    def matrix(
        self,
        parts: Sequence[Projection],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
        kept_inputs: slice = _ALL,
        is_sensitive: bool = False,
    ) -> Matrix:
        """Stacks the projections into one matrix."""
        biases = [
            self.checkpoint.tensor(f"{part.name}.bias", part.outputs) for part in parts if bias
        ]
        return self.backend.matrix(
            self.weight(parts, inputs, kept_inputs),
            bits=self.precision.fine if is_sensitive else self.precision.dense,
            gated=gated,
            # Ranks that share out the inputs add up their results, which must hold one bias.
            bias=_stack(parts, biases) if bias and not kept_inputs.start else None,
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
