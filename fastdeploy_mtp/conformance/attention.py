"""RoPE and attention over a scattered block table, for every type of cache."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, Backend, Buffer, CacheShape, KvScales, Latent
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.conformance.kv_cache import random_scales, stored, uniform_scales
from fastdeploy_mtp.conformance.support import (
    LIMITS,
    Check,
    expect_close,
    expect_equal,
    floats,
    ints,
)
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.models.rows import make_rows, slot_of

Ranges = Sequence[tuple[int, int]]
_TOLERANCE = 4e-3


def rotated(x: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Takes [positions, heads, head_dim]."""
    cos, sin = np.split(table[: len(x), None], 2, -1)
    first, second, still = np.split(x, [cos.shape[-1], table.shape[1]], -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, still], -1)


class Layer:
    """NaN is written to the slots first, as a stale one may hold anything."""

    def __init__(
        self,
        backend: Backend,
        kv_type: str | None,
        shape: tuple[int, int, int] = (6, 2, 24),
        scales: KvScales | None = None,
        context: int = LIMITS.context,
        latent: Latent | None = None,
        rotated: int | None = None,
        score_scale: float | None = None,
    ) -> None:
        self.backend = backend
        self.heads, self.kv_heads, self.dim = shape
        self.rng = np.random.default_rng(0)
        self.sinks: np.ndarray | None = None
        self.blocks = self.rng.permutation(context // 16).tolist()
        self.shape = CacheShape(*shape[1:], 16, latent, score_scale)
        if kv_type and not scales:
            scales = random_scales(self.rng, kv_type, *shape[1:], self.shape.slot[0])
        self.scales, self.cache = scales, backend.kv_cache(self.shape, len(self.blocks), scales)
        self.rope = Rope().table(context, rotated or self.dim)
        self.rows = make_rows(backend, dataclasses.replace(LIMITS, context=context))
        for table in range(LIMITS.sequences):
            self.rows.block_tables.write_row(table, self.blocks)
        self.fill(np.full_like(self.random(LIMITS.tokens), np.nan))

    def random(self, count: int) -> np.ndarray:
        width = self.heads * self.dim + math.prod(self.shape.slot)
        return self.rng.normal(size=(count, width)).astype(np.float32)

    def slots(self, places: Iterable[int]) -> list[int]:
        return [slot_of(self.blocks, 16, place) for place in places]

    def fill(self, qkv: np.ndarray) -> None:
        for first in range(0, len(qkv), LIMITS.tokens):
            part = qkv[first : first + LIMITS.tokens]
            self.run(part, range(first, first + len(part)), attends=False)

    def check_last(self, qkv: np.ndarray, rows: int) -> None:
        self.fill(qkv[:-rows])
        positions = range(len(qkv) - rows, len(qkv))
        expected = self.expected(qkv, [(0, position + 1) for position in positions])
        expect_close(self.run(qkv[-rows:], positions), expected, atol=_TOLERANCE)

    def run(
        self,
        qkv: np.ndarray,
        positions: Sequence[int],
        ranges: Ranges | None = None,
        places: Sequence[int] | None = None,
        parents: Sequence[int] | None = None,
        tables: Sequence[int] | None = None,
        attends: bool = True,
    ) -> np.ndarray:
        backend, rows = self.backend, self.rows
        rows.count.write([len(qkv)])
        rows.positions.write(list(positions))
        rows.slots.write(self.slots(places or positions))
        rows.parents.write(parents or [NO_PARENT] * len(qkv))
        rows.table_of_row.write(tables or [1] * len(qkv))
        rows.key_ranges.write(np.ravel(ranges or [(0, position + 1) for position in positions]))
        queries = self.store(qkv, attends)
        out = backend.buffer((len(qkv), self.heads * self.shape.value_dim), "float32")
        if attends:
            sinks = None if self.sinks is None else floats(backend, self.sinks)
            backend.attention(rows, queries, self.cache, out, sinks)
        return out.read(len(qkv))

    def store(self, qkv: np.ndarray, attends: bool) -> Buffer:
        """Returns what attention takes."""
        buffer, table = floats(self.backend, qkv), floats(self.backend, self.rope)
        self.backend.rope_and_cache(self.rows, buffer, table, self.cache)
        return buffer

    def expected(self, qkv: np.ndarray, ranges: Ranges | None = None) -> np.ndarray:
        """The last rows, one for each range."""
        count, group = len(qkv), self.heads // self.kv_heads
        x = qkv.reshape(count, -1, self.dim)  # float32, or a value could round to another code
        turned = self.heads + self.kv_heads
        x = np.hstack([rotated(x[:, :turned], self.rope), x[:, turned:]])
        kv = x[:, self.heads :].reshape(count, *self.shape.slot)
        kv = (stored(kv, self.scales)[0] if self.scales else kv).repeat(group, 2)
        keys, values = kv[:, 0], kv[:, -1, :, -self.shape.value_dim :]
        ranges = ranges or [(0, row + 1) for row in range(count)]
        queries = x[-len(ranges) :, : self.heads]
        out = np.zeros((len(ranges), *values.shape[1:]))
        for row, (start, end) in enumerate(ranges):
            if start < end:
                scores = np.einsum("hd,khd->hk", queries[row], keys[start:end])
                weights = np.exp(scores * self.shape.score_scale)
                out[row] = np.einsum("hk,khd->hd", weights, values[start:end])
                sunk = 0 if self.sinks is None else np.exp(self.sinks)
                out[row] /= (weights.sum(1) + sunk)[:, None]
        return out.reshape(len(ranges), -1)


MakeLayer = Callable[[Backend, str | None], Layer]


def causal(backend: Backend, kv_type: str | None, rows: int = 22) -> None:
    for shape in [(6, 2, 24), (3, 3, 64), (14, 1, 10), (2, 2, 272)]:
        layer = Layer(backend, kv_type, shape)
        layer.check_last(layer.random(275), rows)


def partial_rope(backend: Backend) -> None:
    layer = Layer(backend, None, rotated=10)
    layer.check_last(layer.random(40), 5)


def custom_score_scale(backend: Backend, kv_type: str | None) -> None:
    layer = Layer(backend, kv_type, score_scale=0.07)
    layer.check_last(layer.random(40), 5)


def any_key_range(backend: Backend, kv_type: str | None, make: MakeLayer = Layer) -> None:
    layer = make(backend, kv_type)
    qkv = layer.random(290)
    ends = layer.rng.integers(0, 291, 290)
    ranges = [(min(end, row // 20 * 19), end) for row, end in enumerate(ends)]
    actual = layer.run(qkv, range(290), ranges, tables=[row % 50 // 47 for row in range(290)])
    expect_close(actual, layer.expected(qkv, ranges), atol=_TOLERANCE)


def windows_and_sinks(backend: Backend, kv_type: str | None) -> None:
    """The blocks that have left the window hold NaN, or whatever an 8-bit cache makes of it."""
    for window in (5, 70):
        layer = Layer(backend, kv_type)
        layer.sinks = np.array([-30, -1, 0, 2, 5, 20], np.float32)
        qkv, positions = layer.random(275), range(240, 275)
        ranges = [(position + 1 - window, position + 1) for position in positions]
        first = ranges[0][0] // 16 * 16
        layer.run(qkv[first:240], range(first, 240), attends=False)
        together = layer.run(qkv[240:], positions, ranges)
        expect_close(together, layer.expected(qkv, ranges), atol=_TOLERANCE)
        for row in (3, 20, 34) if backend.exact else ():
            alone = layer.run(qkv[240 + row][None], [240 + row], [ranges[row]])
            expect_equal(alone[0], together[row])


def extremes(backend: Backend, rows: int = 6) -> None:
    layer = Layer(backend, INT8, (1, 1, 512), uniform_scales(INT8, 1 / 127, 512))
    layer.rope = Rope().table(1, 512).repeat(LIMITS.context, 0)
    for sign in (1, -1):
        qkv = np.ones((260, 3, 512), np.float32) * np.array([[sign], [1], [1]], np.float32)
        qkv[130::2, 1:] = 0.9
        layer.check_last(qkv.reshape(260, -1), rows)


def any_chunks(backend: Backend, kv_type: str | None, make: MakeLayer = Layer) -> None:
    layer = make(backend, kv_type)
    qkv = layer.random(275)
    cuts = [0, 1, 2, 17, 120, 127, 128, 130, 133, 255, 258, 274, 275]
    parts = [layer.run(qkv[a:b], range(a, b)) for a, b in pairwise(cuts)]
    expect_equal(np.vstack(parts), layer.run(qkv, range(275)))


def trees(
    backend: Backend, kv_type: str | None, against_chains: bool, make: MakeLayer = Layer
) -> None:
    """A node attends to its ancestors, and an accepted path moves into place."""
    parents = [NO_PARENT, 0, 0, 1, 2, 2, 5, 3, 6]
    paths = [[0]]
    for node, parent in enumerate(parents[1:], 1):
        paths.append([*paths[parent], node])
    layer = make(backend, kv_type)
    prompt, nodes = layer.random(254), layer.random(10)
    layer.fill(prompt)
    for context in (254, 125, 13, 5):
        positions = [context + len(path) - 1 for path in paths]
        outputs = layer.run(
            nodes[:9], positions, places=range(context, context + 9), parents=parents
        )
        accepted = paths[8]
        sources = ints(backend, layer.slots(context + node for node in accepted))
        destinations = ints(backend, layer.slots(range(context, context + len(accepted))))
        backend.move_kv(ints(backend, [len(accepted)]), layer.cache, sources, destinations)
        [following] = layer.run(nodes[9:], [context + len(accepted)])

        for output, path in zip([*outputs, following], [*paths, [*accepted, 9]], strict=True):
            end = context + len(path)
            if against_chains:
                expect_equal(output, layer.run(nodes[path], range(context, end))[-1])
            else:
                [expected] = layer.expected(np.vstack([prompt[:context], nodes[path]]), [(0, end)])
                expect_close(output, expected, atol=_TOLERANCE)


def long_context(backend: Backend) -> None:
    """Many rows with many keys, beside a tree: a back end may divide such work differently."""
    layer, start, end = Layer(backend, None, (1, 1, 16), context=4096), 3600, 3917
    qkv = layer.random(end + 3)
    layer.fill(qkv[:start])
    positions = [*range(start, end + 2), end + 1]
    parents = [NO_PARENT] * 318 + [317, 317]
    tables = [0] * 317 + [1] * 3
    together = layer.run(qkv[start:], positions, None, range(start, end + 3), parents, tables)
    chain = np.delete(qkv, -2, 0)
    expected = layer.expected(chain, [(0, position + 1) for position in positions[:-1]])
    expect_close(np.delete(together, -2, 0), expected, atol=_TOLERANCE)
    if backend.exact:
        expect_equal(layer.run(chain[-4:], positions[-5:-1]), together[[-5, -4, -3, -1]])


def _checks_for(kv_type: str | None) -> list[Check]:
    cache = f"{kv_type or 'fp16'} attention"
    return [
        Check(f"{cache}: causal", causal, (kv_type,), kv_type),
        Check(f"{cache}: custom score scale", custom_score_scale, (kv_type,), kv_type),
        Check(f"{cache}: any key range", any_key_range, (kv_type,), kv_type),
        Check(f"{cache}: windows and sinks", windows_and_sinks, (kv_type,), kv_type),
        Check(f"{cache}: trees", trees, (kv_type, False), kv_type),
        Check(f"exact: {cache} in any chunks", any_chunks, (kv_type,), kv_type, True),
        Check(f"exact: {cache} in a tree", trees, (kv_type, True), kv_type, True),
    ]


CHECKS = [
    *(check for kv_type in (None, INT8, FP8) for check in _checks_for(kv_type)),
    Check("fp16 attention: RoPE on part of a head", partial_rope),
    Check("fp16 attention: long context", long_context),
    Check(f"{INT8} attention: at the extremes", extremes, kv_type=INT8),
]
