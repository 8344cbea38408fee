"""What one layer keeps of earlier tokens: a paged KV cache, or a recurrent state."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fastdeploy_mtp.backend import (
    Backend,
    Buffer,
    CacheShape,
    KVCache,
    KvScales,
    Latent,
    Rows,
    StateRows,
    StateShape,
)
from fastdeploy_mtp.ipc.messages import Pools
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
    window: int | None = None  # A token sees this many keys, its own included.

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

    def __init__(self, name: str, spec: KVCacheSpec, kv_heads: range, limits: Limits) -> None:
        """`name` is the layer's prefix, which names its KV scales. `kv_heads` are this rank's."""
        self.name, self.spec = name, spec
        self.shape = spec.shape(limits.block_size, len(kv_heads))
        self.is_windowed = bool(spec.window and limits.window)
        self._kv_heads = channels(kv_heads, 1)

    def view_of(self, rows: Rows) -> Rows:
        """The rows with the slots and key ranges of this cache's group."""
        if not self.is_windowed:
            return rows
        assert rows.windowed
        return rows.windowed

    def allocate(self, backend: Backend, pools: Pools, scales: KvScales | None) -> None:
        """The scales are for all ranks' heads."""
        if scales:
            own = self._kv_heads
            scales = KvScales(scales.quant_type, scales.steps[:, own], scales.zero_points[:, own])
        num_blocks = pools.window_blocks if self.is_windowed else pools.blocks
        self.blocks = backend.kv_cache(self.shape, num_blocks, scales)


class RecurrentLayer(Protocol):
    shape: StateShape

    def allocate(self, num_states: int) -> None: ...

    def replay(self, rows: StateRows, draft_slots: Buffer) -> None:
        """Takes the states through drafts of an earlier pass, which have been accepted."""
