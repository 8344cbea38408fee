"""The portable back end's KV cache: float32, or 8-bit codes that are restored as they are read."""

import paddle

from fastdeploy_mtp.backend import KV_BOUNDS, CacheShape, KvScales
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.ipc.messages import Clipping

# Beyond these, rounding alone does not bring a value within the bound.
_CLIPPED_ABOVE = {INT8: 127.5, FP8: 464}


class Cache:
    def __init__(self, shape: CacheShape, num_blocks: int, scales: KvScales | None) -> None:
        self.shape = shape
        self._quant_type = scales.quant_type if scales else None
        if scales:
            self._steps = paddle.to_tensor(scales.steps)
            self._zero_points = paddle.to_tensor(scales.zero_points)
        # FP8 codes are held as int8, which Paddle can index.
        size = [num_blocks * shape.block_size, 2, shape.kv_heads, shape.head_dim]
        self._slots = paddle.empty(size, "int8" if scales else "float32")

    def write(self, slots: paddle.Tensor, values: paddle.Tensor) -> Clipping:
        if not self._quant_type:
            self._slots.index_put_((slots,), values)
            return Clipping()
        scaled, bound = values / self._steps + self._zero_points, KV_BOUNDS[self._quant_type]
        within = int((scaled.abs() <= _CLIPPED_ABOVE[self._quant_type]).sum())
        scaled = scaled.clip(-bound, bound)
        is_fp8 = self._quant_type == FP8
        codes = scaled.astype(FP8).view("int8") if is_fp8 else scaled.round().astype("int8")
        self._slots.index_put_((slots,), codes)
        return Clipping(int(values.size), int(values.size) - within)

    def read(self, slots: paddle.Tensor) -> paddle.Tensor:
        stored = self._slots.gather(slots)
        if not self._quant_type:
            return stored
        codes = stored.view(FP8) if self._quant_type == FP8 else stored
        return (codes.astype("float32") - self._zero_points) * self._steps

    def move(self, sources: paddle.Tensor, destinations: paddle.Tensor) -> None:
        self._slots.index_put_((destinations,), self._slots.gather(sources))
