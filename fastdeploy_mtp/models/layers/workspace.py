"""The buffers and tables that the layers of one model share."""

from collections import Counter

import numpy as np

from fastdeploy_mtp.backend import Buffer, filled_buffer
from fastdeploy_mtp.models.layers.kv_cache import KVCacheSpec, PagedCache
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.rope import Rotary
from fastdeploy_mtp.models.rows import Limits


class Workspace:
    def __init__(self, load: WeightLoader, limits: Limits) -> None:
        backend, hidden_size = load.backend, load.hidden_size
        self.residual = backend.buffer((limits.tokens, hidden_size), "float32")
        self.update = self.residual
        """A block adds its result to this, and then calls apply_update()."""
        self.caches: list[PagedCache] = []
        self._backend, self._ranks, self._limits = backend, load.ranks, limits
        self._rope_tables: dict[Rotary, Buffer] = {}
        self._buffers: dict[tuple[str, int, int], Buffer] = {}
        self._every_head: dict[int, Buffer] = {}
        if load.ranks:
            self.update = backend.buffer((limits.tokens, hidden_size), "float32")
            self._ones = filled_buffer(backend, np.ones((limits.tokens, 1), np.float32))
            self._zero_row = backend.buffer((1, hidden_size), "float32")
            self._row_zero = backend.buffer((limits.tokens,), "int32")

    def apply_update(self, count: Buffer) -> None:
        """With tensor parallelism, adds all ranks' updates to the residual and zeroes this one."""
        if self._ranks:
            self._ranks.all_reduce(count, self.update)
            self._backend.add_weighted(count, self.update, self._ones, self.residual)
            self._backend.gather_rows(count, self._zero_row, self._row_zero, self.update)

    def add_cache(self, name: str, spec: KVCacheSpec, kv_heads: range) -> PagedCache:
        self.caches.append(PagedCache(name, spec, kv_heads, self._limits.block_size))
        return self.caches[-1]

    def rope_table(self, rotary: Rotary) -> Buffer:
        if rotary not in self._rope_tables:
            table = rotary.table(self._limits.context)
            self._rope_tables[rotary] = filled_buffer(self._backend, table)
        return self._rope_tables[rotary]

    def borrow(self, *widths: int, dtype: str = "float32") -> list[Buffer]:
        """Distinct buffers, which hold their contents until another block of the stack runs."""
        lent: Counter[int] = Counter()
        buffers = []
        for width in widths:
            lent[width] += 1
            if (key := (dtype, width, lent[width])) not in self._buffers:
                self._buffers[key] = self._backend.buffer((self._limits.tokens, width), dtype)
            buffers.append(self._buffers[key])
        return buffers

    def every_head(self, heads: int) -> Buffer:
        """The choices that make a grouped product give each head its own matrix."""
        if heads not in self._every_head:
            choices = np.tile(np.arange(heads, dtype=np.int32), (self._limits.tokens, 1))
            self._every_head[heads] = filled_buffer(self._backend, choices)
        return self._every_head[heads]
