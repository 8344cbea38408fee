"""What layers are made from: a checkpoint's weights, and buffers that they all share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import Backend, Buffer, Matrix, Norm, filled_buffer
from fastdeploy_mtp.models.config import AttentionConfig
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.sharding import Ranks, Shard
from fastdeploy_mtp.models.weights.checkpoint import Checkpoint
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
    attention: AttentionConfig
    precision: Precision
    ranks: Ranks | None = None

    @property
    def shard(self) -> Shard:
        return self.ranks.shard if self.ranks else Shard()

    def gain(self, name: str, size: int) -> np.ndarray:
        return self.checkpoint.tensor(f"{name}.weight", size).astype(np.float32)

    def norm(self, name: str) -> Norm:
        shape = self.attention.shape
        gain = filled_buffer(self.backend, self.gain(name, shape.hidden_size))
        return Norm(gain, shape.rms_norm_eps)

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


class Workspace:
    """The buffers that the layers of one stack pass their rows through."""

    def __init__(self, load: WeightLoader, limits: Limits) -> None:
        backend, hidden_size = load.backend, load.attention.shape.hidden_size
        self.rows = limits.rows
        self.residual = backend.buffer((limits.rows, hidden_size), "float32")
        self.update = self.residual
        """A block adds its result to this, and then calls apply_update()."""
        self.rope_table = filled_buffer(backend, load.attention.rope_table(limits.context))
        self._backend, self._ranks = backend, load.ranks
        self._buffers: dict[tuple[str, int, int], Buffer] = {}
        self._every_head: Buffer | None = None
        if load.ranks:
            self.update = backend.buffer((limits.rows, hidden_size), "float32")
            self._ones = filled_buffer(backend, np.ones((limits.rows, 1), np.float32))
            self._zero_row = backend.buffer((1, hidden_size), "float32")
            self._row_zero = backend.buffer((limits.rows,), "int32")

    def apply_update(self, count: Buffer) -> None:
        if self._ranks:
            self._ranks.add_up(count, self.update)
            self._backend.add_weighted(count, self.update, self._ones, self.residual)
            self._backend.gather_rows(count, self._zero_row, self._row_zero, self.update)

    def borrow(self, *widths: int, dtype: str = "float32") -> list[Buffer]:
        """Distinct buffers, which hold their contents until another block of the stack runs."""
        lent: Counter[int] = Counter()
        buffers = []
        for width in widths:
            lent[width] += 1
            if (key := (dtype, width, lent[width])) not in self._buffers:
                self._buffers[key] = self._backend.buffer((self.rows, width), dtype)
            buffers.append(self._buffers[key])
        return buffers

    def every_head(self, heads: int) -> Buffer:
        """The choices that make a grouped product give each head its own matrix."""
        if self._every_head is None:
            choices = np.tile(np.arange(heads, dtype=np.int32), (self.rows, 1))
            self._every_head = filled_buffer(self._backend, choices)
        return self._every_head
