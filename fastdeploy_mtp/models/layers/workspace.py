"""The buffers and tables that the layers of one model share."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from fastdeploy_mtp.backend import Buffer, Rows, filled_buffer
from fastdeploy_mtp.models.layers.kv_cache import KVCacheSpec, PagedCache, RecurrentLayer
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.rope import Rotary
from fastdeploy_mtp.models.rows import Limits


class Workspace:
    def __init__(
        self, load: WeightLoader, limits: Limits, other_caches: Sequence[PagedCache] = ()
    ) -> None:
        """Its layers may read `other_caches`, which belong to another model."""
        self.limits, self._backend, self._other_caches = limits, load.backend, other_caches
        self.hidden_size = load.hidden_size
        self.caches: list[PagedCache] = []
        self.recurrent_layers: list[RecurrentLayer] = []
        self._rope_tables: dict[Rotary, Buffer] = {}
        self._query_scales: dict[Rotary, Buffer] = {}
        self._buffers: dict[tuple[str, int, int], Buffer] = {}
        self._columns: dict[float, Buffer] = {}
        self._every_head: dict[int, Buffer] = {}
        self.residual = self._backend.buffer((limits.tokens, load.hidden_size), "float32")

    def add_cache(self, name: str, spec: KVCacheSpec, kv_heads: range) -> PagedCache:
        self.caches.append(PagedCache(name, spec, kv_heads, self.limits))
        return self.caches[-1]

    def cache_of(self, name: str) -> PagedCache:
        return next(each for each in (*self.caches, *self._other_caches) if each.name == name)

    def rope(self, rotary: Rotary) -> Callable[[Rows], tuple[Rows, Buffer]]:
        """A function that gives the rows and the table for a RoPE op.

        With M-RoPE each pass brings its own table, which has an entry for each row.
        """
        if not self.limits.mrope or self.limits.mrope.rotary != rotary:
            table = self.rope_table(rotary)
            return lambda rows: (rows, table)
        every_row = self.every_row()
        return lambda rows: (replace(rows, positions=every_row), cast(Buffer, rows.rotations))

    def rope_table(self, rotary: Rotary) -> Buffer:
        if rotary not in self._rope_tables:
            table = rotary.table(self.limits.context, self.limits.max_model_len)
            self._rope_tables[rotary] = filled_buffer(self._backend, table)
        return self._rope_tables[rotary]

    def query_scales(self, rotary: Rotary) -> Buffer | None:
        if rotary not in self._query_scales:
            if (table := rotary.query_scales(self.limits.context)) is None:
                return None
            self._query_scales[rotary] = filled_buffer(self._backend, table)
        return self._query_scales[rotary]

    def column(self, value: float) -> Buffer:
        """The same factor for every row."""
        if value not in self._columns:
            values = np.full((self.limits.tokens, 1), value, np.float32)
            self._columns[value] = filled_buffer(self._backend, values)
        return self._columns[value]

    def shared(self, name: str, width: int) -> Buffer:
        """One buffer for all who ask by this name, which is never lent to others."""
        if (key := (name, width, 0)) not in self._buffers:
            self._buffers[key] = self._backend.buffer((self.limits.tokens, width), "float32")
        return self._buffers[key]

    def borrow(self, *widths: int, dtype: str = "float32") -> list[Buffer]:
        """Distinct buffers, which hold their contents until another block of the stack runs."""
        lent: Counter[int] = Counter()
        buffers = []
        for width in widths:
            lent[width] += 1
            if (key := (dtype, width, lent[width])) not in self._buffers:
                self._buffers[key] = self._backend.buffer((self.limits.tokens, width), dtype)
            buffers.append(self._buffers[key])
        return buffers

    def row_zero(self) -> Buffer:
        """The indices that give every row the first."""
        if (key := ("row zero", 1, 0)) not in self._buffers:
            self._buffers[key] = self._backend.buffer((self.limits.tokens,), "int32")
        return self._buffers[key]

    def every_row(self) -> Buffer:
        """The indices that give every row its own."""
        if (key := ("every row", 1, 0)) not in self._buffers:
            indices = np.arange(self.limits.tokens, dtype=np.int32)
            self._buffers[key] = filled_buffer(self._backend, indices)
        return self._buffers[key]

    def every_head(self, heads: int) -> Buffer:
        """The choices that make a grouped product give each head its own matrix."""
        if heads not in self._every_head:
            choices = np.tile(np.arange(heads, dtype=np.int32), (self.limits.tokens, 1))
            self._every_head[heads] = filled_buffer(self._backend, choices)
        return self._every_head[heads]
