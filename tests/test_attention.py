"""The KV write and attention against NumPy, for every back end and cache type."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

from fastdeploy_mtp.backend import NO_PARENT, CacheShape, KvScales
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.ipc.messages import Clipping
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.models.rows import make_rows, slot_of
from tests.test_conformance import LIMITS, floats, ints, require_exact


@pytest.fixture(params=[None, INT8, FP8])
def kv_type(request):
    return request.param


def random_scales(rng, kv_type, kv_heads, dim):
    """Narrow enough that some normal values are clipped."""
    size = (2, kv_heads, dim)
    steps = rng.uniform(2, 5, size) / (127 if kv_type == INT8 else 448)
    zero_points = rng.uniform(-30, 30, size) * (kv_type == INT8)
    return KvScales(kv_type, steps.astype(np.float32), zero_points.astype(np.float32))


def stored(kv, scales):
    """What comes back from a cache, and the number of values that were clipped."""
    scaled = kv / scales.steps + scales.zero_points
    if scales.quant_type == INT8:
        codes, clipped = np.rint(scaled).clip(-127, 127), np.abs(scaled) > 127.5
    else:
        codes = scaled.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
        clipped = np.abs(scaled) > 464
    return (codes - scales.zero_points) * scales.steps, clipped.sum()


def write_and_read(backend, kv, scales):
    """At position 0 RoPE changes nothing."""
    count, _, kv_heads, dim = kv.shape
    cache = backend.kv_cache(CacheShape(kv_heads, dim, 16), 20, scales)
    rows, slots = make_rows(backend, LIMITS), np.random.default_rng(0).permutation(320)[:count]
    rows.count.write([count])
    rows.slots.write(slots)
    qkv = np.hstack([np.zeros((count, kv_heads * dim)), kv.reshape(count, -1)])
    backend.rope_and_cache(rows, floats(backend, qkv), floats(backend, Rope().table(1, dim)), cache)
    return backend.read_kv(cache, slots)


def uniform_scales(kv_type, step, dim):
    steps = np.full((2, 1, dim), step, np.float32)
    return KvScales(kv_type, steps, np.zeros_like(steps))


@pytest.mark.parametrize("kv_type", [INT8, FP8])
@pytest.mark.parametrize("kv_heads,dim", [(2, 24), (1, 10), (3, 134)])
def test_quantise_and_write(backend, kv_type, kv_heads, dim):
    rng = np.random.default_rng(0)
    scales = random_scales(rng, kv_type, kv_heads, dim)
    kv = rng.normal(size=(300, 2, kv_heads, dim)).astype(np.float32)
    expected, clipped = stored(kv, scales)
    assert np.array_equal(write_and_read(backend, kv, scales), expected)
    assert clipped > 0 and backend.clipping() == Clipping(kv.size, clipped)


def test_int8_rounds_halves_to_even_as_fastdeploy_does(backend):
    kv = np.float32([1.25, 1.75, -0.75, 100]) * np.ones((1, 2, 1, 1), np.float32)
    restored = write_and_read(backend, kv, uniform_scales(INT8, 63.5 / 127, 4))
    assert restored.reshape(2, 4).tolist() == [[1, 2, -1, 63.5]] * 2
    assert backend.clipping() == Clipping(8, 2)


def test_fp8_keeps_every_code_and_rounds_every_midpoint(backend):
    codes = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    middles = (codes[1:] + codes[:-1]) / 2
    beside = [np.nextafter(middles, np.float32(end)) for end in (0, 999)]
    sizes = np.concatenate([codes, middles, *beside, np.float32([1e-30, 465, 1e30])])
    kv = np.stack([sizes, -sizes], 1).reshape(-1, 2, 1, 4)
    scales = uniform_scales(FP8, 1, 4)
    assert np.array_equal(write_and_read(backend, kv, scales), stored(kv, scales)[0])


def test_a_16_bit_cache_reads_back_and_counts_nothing(backend):
    kv = np.random.default_rng(0).normal(size=(50, 2, 2, 24)).astype(np.float16)
    assert np.array_equal(write_and_read(backend, kv, None), kv)
    assert backend.clipping() == Clipping(0, 0)


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_attention_does_not_overflow_at_the_extremes(backend, sign):
    layer = Attention(backend, INT8, heads=1, kv_heads=1, dim=512)
    layer.rope = Rope().table(1, 512).repeat(LIMITS.context, 0)
    layer.scales = uniform_scales(INT8, 1 / 127, 512)
    layer.cache = backend.kv_cache(CacheShape(1, 512, 16), 20, layer.scales)
    qkv = np.ones((260, 3, 512), np.float32) * np.float32([[sign], [1], [1]])
    qkv[130::2, 1:] = 0.9
    qkv = qkv.reshape(260, -1)
    np.testing.assert_allclose(layer.run(qkv, range(260)), layer.expected(qkv), atol=4e-3)


class Attention:
    """One layer's attention over a scattered block table, with NaN in every unwritten slot."""

    def __init__(self, backend, kv_type, heads=6, kv_heads=2, dim=24):
        self.backend, self.heads, self.kv_heads, self.dim = backend, heads, kv_heads, dim
        self.rng = np.random.default_rng(0)
        self.blocks = self.rng.permutation(20).tolist()
        self.scales = kv_type and random_scales(self.rng, kv_type, kv_heads, dim)
        self.cache = backend.kv_cache(CacheShape(kv_heads, dim, 16), 20, self.scales)
        self.rope = Rope().table(LIMITS.context, dim)
        self.rows = make_rows(backend, LIMITS)
        self.rows.block_tables.write_row(1, self.blocks)
        self.rows.table_of_row.write([1] * LIMITS.rows)
        self.run(np.full_like(self.random(320), np.nan), range(320), ranges=[(0, 0)] * 320)

    def random(self, count):
        width = (self.heads + 2 * self.kv_heads) * self.dim
        return self.rng.normal(size=(count, width)).astype(np.float32)

    def slots(self, places):
        return [slot_of(self.blocks, 16, place) for place in places]

    def run(self, qkv, positions, ranges=None, places=None, parents=None):
        backend, rows = self.backend, self.rows
        rows.count.write([len(qkv)])
        rows.positions.write(list(positions))
        rows.slots.write(self.slots(places or positions))
        rows.parents.write(parents or [NO_PARENT] * len(qkv))
        rows.key_ranges.write(np.ravel(ranges or [(0, position + 1) for position in positions]))
        buffer = floats(backend, qkv)
        out = backend.buffer((len(qkv), self.heads * self.dim), "float32")
        backend.rope_and_cache(rows, buffer, floats(backend, self.rope), self.cache)
        backend.attention(rows, buffer, self.cache, out)
        return out.read(len(qkv))

    def expected(self, qkv, ranges=None):
        count, group = len(qkv), self.heads // self.kv_heads
        x = qkv.reshape(count, -1, self.dim)  # float32, or a value could round to another code
        cos, sin = np.split(self.rope[:count, None], 2, -1)
        first, second = np.split(x, 2, -1)
        rotated = np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        kv = np.stack([rotated[:, self.heads : -self.kv_heads], x[:, -self.kv_heads :]], 1)
        keys, values = (
            (stored(kv, self.scales)[0] if self.scales else kv).repeat(group, 2).swapaxes(0, 1)
        )
        out = np.zeros((count, self.heads, self.dim))
        for row, (start, end) in enumerate(ranges or [(0, row + 1) for row in range(count)]):
            if start < end:
                scores = np.einsum("hd,khd->hk", rotated[row, : self.heads], keys[start:end])
                weights = np.exp(scores / np.sqrt(self.dim))
                out[row] = np.einsum("hk,khd->hd", weights, values[start:end])
                out[row] /= weights.sum(1, keepdims=True)
        return out.reshape(count, -1)


@pytest.mark.parametrize("shape", [(6, 2, 24), (3, 3, 64), (14, 1, 10), (2, 2, 272)])
def test_causal_attention(backend, kv_type, shape):
    layer = Attention(backend, kv_type, *shape)
    qkv = layer.random(275)
    np.testing.assert_allclose(layer.run(qkv, range(275)), layer.expected(qkv), atol=4e-3)


def test_attention_honours_any_key_range(backend, kv_type):
    layer = Attention(backend, kv_type)
    qkv = layer.random(290)
    ends = layer.rng.integers(0, 291, 290)
    ranges = [(min(end, row // 20 * 19), end) for row, end in enumerate(ends)]
    actual = layer.run(qkv, range(290), ranges)
    np.testing.assert_allclose(actual, layer.expected(qkv, ranges), atol=4e-3)


def test_attention_is_independent_of_chunking(backend, kv_type):
    require_exact(backend)
    layer = Attention(backend, kv_type)
    qkv = layer.random(275)
    cuts = [0, 1, 2, 17, 120, 127, 128, 130, 133, 255, 258, 274, 275]
    parts = [layer.run(qkv[a:b], range(a, b)) for a, b in pairwise(cuts)]
    assert np.array_equal(np.vstack(parts), layer.run(qkv, range(275)))


@pytest.mark.parametrize("context", [5, 13, 125, 254])
def test_a_tree_node_attends_as_in_a_chain_and_its_path_moves_into_place(backend, kv_type, context):
    parents = [NO_PARENT, 0, 0, 1, 2, 2, 5, 3, 6]
    paths = [[0]]
    for node, parent in enumerate(parents[1:], 1):
        paths.append([*paths[parent], node])
    tree, chain = Attention(backend, kv_type), Attention(backend, kv_type)
    prompt, nodes, following = tree.random(context), tree.random(9), tree.random(1)
    tree.run(prompt, range(context))
    chain.run(prompt, range(context))

    def check(actual, qkv):
        np.testing.assert_allclose(actual, chain.expected(np.vstack([prompt, qkv]))[-1], atol=4e-3)
        if backend.exact:
            assert np.array_equal(actual, chain.run(qkv, range(context, context + len(qkv)))[-1])

    positions = [context + len(path) - 1 for path in paths]
    outputs = tree.run(nodes, positions, places=range(context, context + 9), parents=parents)
    for output, path in zip(outputs, paths, strict=True):
        check(output, nodes[path])

    accepted = paths[8]
    sources = ints(backend, tree.slots(context + node for node in accepted))
    destinations = ints(backend, tree.slots(range(context, context + len(accepted))))
    backend.move_kv(ints(backend, [len(accepted)]), tree.cache, sources, destinations)
    check(
        tree.run(following, [context + len(accepted)])[0], np.vstack([nodes[accepted], following])
    )
