"""One layer's KV cache: floats, or signed 8-bit codes."""

from collections.abc import Callable

import numpy as np
import paddle

from fastdeploy_mtp.backend import KV_BOUNDS, CacheShape, KvScales
from fastdeploy_mtp.config import FP8, INT8

# Beyond these, rounding alone does not bring a value within the bound.
_CLIPPED_ABOVE = {INT8: 127.5, FP8: 464}
_HALF_BOUND = 65504
_ROUNDER = 1.5 * 2**23  # Adding it rounds halves to even, which XPU's `round` may not.


PutRows = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], None]


def assign_rows(stored: paddle.Tensor, rows: paddle.Tensor, values: paddle.Tensor) -> None:
    """Of XPU's writes, only this one takes int8 and leaves the rest of the tensor alone."""
    stored[rows.astype("int64")] = values


class Cache:
    """Laid out as [K and V, kv heads, slots, head_dim], so attention needs no transpose."""

    def __init__(
        self,
        shape: CacheShape,
        num_blocks: int,
        scales: KvScales | None,
        float_dtype: str,
        put_rows: PutRows,
    ) -> None:
        self.shape, self._put_rows = shape, put_rows
        self.quant_type = scales.quant_type if scales else None
        if scales:
            self.steps = paddle.to_tensor(scales.steps)
            self.zero_points = paddle.to_tensor(scales.zero_points)
        num_slots = num_blocks * shape.block_size
        self._first_rows = paddle.to_tensor(np.arange(shape.slot[0] * shape.kv_heads) * num_slots)
        # FP8 codes are held as int8, which Paddle can index.
        size = [len(self._first_rows) * num_slots, shape.head_dim]
        self._stored = paddle.zeros(size, "int8" if scales else float_dtype)

    def write(self, slots: paddle.Tensor, values: paddle.Tensor) -> paddle.Tensor | None:
        """Takes [slots, K and V, kv heads, head_dim]. An 8-bit cache counts what it clips."""
        clipped = None
        if not self.quant_type:
            stored = _saturate(values, _HALF_BOUND).astype(self._stored.dtype)
        else:
            scaled = values / self.steps + self.zero_points
            within = scaled.abs() <= _CLIPPED_ABOVE[self.quant_type]
            clipped = (~within).astype("int64").sum()
            scaled = _saturate(scaled, KV_BOUNDS[self.quant_type])
            if self.quant_type == FP8:
                stored = scaled.astype(FP8).view("int8")
            else:
                stored = ((scaled + _ROUNDER) - _ROUNDER).astype("int8")
        self._put_rows(self._stored, self._rows(slots), stored.reshape([-1, self.shape.head_dim]))
        return clipped

    def read(self, slots: paddle.Tensor) -> paddle.Tensor:
        codes = self._widen(self._stored.gather(self._rows(slots)))
        codes = codes.reshape([len(slots), *self.shape.slot])
        return (codes - self.zero_points) * self.steps if self.quant_type else codes

    def read_blocks(self, blocks: paddle.Tensor) -> paddle.Tensor:
        """float32 [K and V, kv heads, blocks, block_size * head_dim], of codes if it is 8-bit."""
        parts, heads, dim = self.shape.slot
        by_block = self._stored.reshape([parts, heads, -1, self.shape.block_size * dim])
        return self._widen(by_block.gather(blocks, axis=2))

    def move(self, sources: paddle.Tensor, destinations: paddle.Tensor) -> None:
        moved = self._stored.gather(self._rows(sources))
        self._put_rows(self._stored, self._rows(destinations), moved)

    def _rows(self, slots: paddle.Tensor) -> paddle.Tensor:
        return (slots.astype("int64").unsqueeze(1) + self._first_rows).flatten()

    def _widen(self, stored: paddle.Tensor) -> paddle.Tensor:
        return (stored.view(FP8) if self.quant_type == FP8 else stored).astype("float32")


def _saturate(values: paddle.Tensor, bound: float) -> paddle.Tensor:
    """NaN becomes -bound, so a cache holds only finite values."""
    return paddle.where(values > -bound, values, paddle.full_like(values, -bound)).clip(max=bound)
