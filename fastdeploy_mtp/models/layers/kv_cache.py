"""One attention layer's paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend import Backend, CacheShape, KVCache, KvScales, Latent
from fastdeploy_mtp.models.rope import Rotary
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.sharding import channels


@dataclass(frozen=True)
class KVCacheSpec:
    """What a layer stores for each token, over all tensor-parallel ranks."""

    num_kv_heads: int
    head_dim: int
    rotary: Rotary
    latent: Latent | None = None
    score_scale: float | None = None

    def shape(self, block_size: int, kv_heads: int | None = None) -> CacheShape:
        kv_heads = kv_heads or self.num_kv_heads
        return CacheShape(kv_heads, self.head_dim, block_size, self.latent, self.score_scale)

    @property
    def key_order(self) -> np.ndarray:
        """For each channel of a cached key, the checkpoint's channel. KV scales follow it too."""
        return self.rotary.channel_order(self.head_dim, rotates_last=bool(self.latent))


class PagedCache:
    """It is made with its layer, and allocated once the weights have taken their memory."""

    blocks: KVCache

    def __init__(self, name: str, spec: KVCacheSpec, kv_heads: range, block_size: int) -> None:
        """`name` is the layer's prefix, which names its KV scales. `kv_heads` are this rank's."""
        self.name, self.spec = name, spec
        self.shape = spec.shape(block_size, len(kv_heads))
        self._kv_heads = channels(kv_heads, 1)

    def allocate(self, backend: Backend, num_blocks: int, scales: KvScales | None) -> None:
        """The scales are for all ranks' heads."""
        if scales:
            own = self._kv_heads
            scales = KvScales(scales.quant_type, scales.steps[:, own], scales.zero_points[:, own])
        self.blocks = backend.kv_cache(self.shape, num_blocks, scales)


Move = tuple[int, int]  # from a slot, to a slot


class KVMover:
    def __init__(self, backend: Backend, caches: Sequence[PagedCache], limits: Limits) -> None:
        self._most = limits.sampled_tokens
        self._count = count = backend.buffer((1,), "int32")
        self._slots = [backend.buffer((self._most,), "int32") for _ in range(2)]

        def move() -> None:
            for cache in caches:
                backend.move_kv(count, cache.blocks, *self._slots)

        self._move = backend.record(move)

    def __call__(self, moves: Sequence[Move]) -> None:
        for start in range(0, len(moves), self._most):
            part = moves[start : start + self._most]
            self._count.write([len(part)])
            for buffer, slots in zip(self._slots, zip(*part, strict=True), strict=True):
                buffer.write(slots)
            self._move()
