"""Every back end and instruction set against NumPy. The sampler and the mask op have own files."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from scipy.linalg import hadamard

from fastdeploy_mtp.backend import (
    NO_PARENT,
    REJECTED,
    CacheShape,
    Norm,
    Samples,
    create_backend,
    filled_buffer,
)
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.models.layers import Limits
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.models.rows import make_rows, slot_of

LIMITS = Limits(rows=320, sampled_rows=8, sequences=2, context=320, block_size=16)


def ints(backend, values):
    return filled_buffer(backend, np.array(values, np.int32))


def floats(backend, values):
    return filled_buffer(backend, np.array(values, np.float32))


def normed(x, gain):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * gain


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def require_exact(backend):
    if not backend.exact:
        pytest.skip("this back end does not promise exactness")


def multiply(backend, x, matrix, outputs, start=None, **options):
    out = floats(backend, np.zeros((len(x), outputs)) if start is None else start)
    backend.linear(ints(backend, [len(x)]), floats(backend, x), matrix, out, **options)
    return out.read(len(x))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows,outputs,inputs", [(1, 1, 3), (5, 37, 130), (61, 64, 1200)])
def test_linear(backend, int8, gated, rows, outputs, inputs):
    rng = np.random.default_rng(0)
    weight = rng.normal(0, inputs**-0.5, (outputs * (1 + gated), inputs)).astype(ml_dtypes.bfloat16)
    bias, gain = rng.normal(size=len(weight)), rng.normal(1, 0.1, inputs)
    x, residual = rng.normal(size=(rows, inputs)), rng.normal(size=(rows, outputs))
    expected = normed(x, gain) @ weight.astype(np.float64).T + bias
    if gated:
        gate, up = np.split(expected, 2, axis=1)
        expected = gate / (1 + np.exp(-gate)) * up

    matrix = backend.matrix(weight, int8=int8, gated=gated, bias=bias)
    norm = Norm(floats(backend, gain), 1e-5)
    actual = multiply(backend, x, matrix, outputs, residual, norm=norm, accumulate=True)
    assert relative_error(actual - residual, expected) < (0.02 if int8 else 0.004)


def test_int8_products_do_not_overflow_at_the_extremes(backend):
    rng = np.random.default_rng(0)
    weight = np.vstack([np.ones(256), -np.ones(256), rng.choice([-1.0, 1.0], 256)])
    x = np.vstack([weight, np.tile([1.0, 0.0], 128), np.tile([0.505, 0.495], 128), np.zeros(256)])
    # The cpu back end rotates groups of 64 before it rounds them.
    for rotation in (np.eye(256), np.kron(np.eye(4), hadamard(64) / 8)):
        actual = multiply(backend, x @ rotation, backend.matrix(weight @ rotation, int8=True), 3)
        np.testing.assert_allclose(actual, x @ weight.T, rtol=0.01, atol=1)


def test_an_outlier_does_not_erase_the_rest_of_its_row(backend):
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(32, 1024)), rng.normal(size=(1, 1024))
    x[0, 5], weight[:, :64] = 1e4, 0
    actual = multiply(backend, x, backend.matrix(weight, int8=True), 32)
    assert relative_error(actual, x @ weight.T) < 0.02


@pytest.mark.parametrize("int8", [False, True])
def test_a_product_is_independent_of_other_rows_and_threads(backend, device, int8):
    require_exact(backend)
    rng = np.random.default_rng(0)
    matrix, x = backend.matrix(rng.normal(size=(200, 333)), int8=int8), rng.normal(size=(70, 333))
    together = multiply(backend, x, matrix, 200)
    for count in range(1, 15):
        threaded = create_backend(EngineConfig("unused", num_threads=1 + count % 5, **device))
        assert np.array_equal(multiply(threaded, x[-count:], matrix, 200), together[-count:])


@pytest.mark.parametrize("int8", [False, True])
def test_embed(backend, int8):
    table = np.random.default_rng(0).normal(size=(70, 45)).astype(np.float16)
    ids, out = [69, 0, 33, 33], backend.buffer((4, 45), "float32")
    backend.embed(ints(backend, [4]), backend.matrix(table, int8=int8), ints(backend, ids), out)
    np.testing.assert_allclose(out.read(4), table[ids], atol=0.025)


def test_norms_and_gather(backend):
    rng = np.random.default_rng(0)
    x, y, gains = rng.normal(size=(20, 37)), rng.normal(size=(20, 37)), rng.normal(size=(2, 37))
    first, second = (Norm(floats(backend, gain), 1e-5) for gain in gains)
    order = rng.permutation(20)
    count, xs, ys = ints(backend, [19]), floats(backend, x), floats(backend, y)

    out = backend.buffer((20, 37), "float32")
    backend.rms_norm(count, xs, first, out)
    np.testing.assert_allclose(out.read(19), normed(x, gains[0])[:19], rtol=1e-5)
    backend.gather_rows(count, xs, ints(backend, order), out)
    np.testing.assert_allclose(out.read(19), x[order[:19]], rtol=1e-6)
    assert not out.read(20)[19].any()

    joined = backend.buffer((20, 74), "float32")
    backend.mtp_norm_concat(count, xs, first, ys, ints(backend, order), second, joined)
    expected = np.hstack([normed(x, gains[0]), normed(y[order], gains[1])])
    np.testing.assert_allclose(joined.read(19), expected[:19], rtol=1e-5)


def test_a_recorded_pass_reads_its_row_count_when_replayed(backend):
    count, out = ints(backend, [1]), backend.buffer((3, 2), "float32")
    x, order = floats(backend, [[1, 2], [3, 4], [5, 6]]), ints(backend, [2, 1, 0])
    replay = backend.record(lambda: backend.gather_rows(count, x, order, out))
    count.write([2])
    replay()
    assert out.read(3).tolist() == [[5, 6], [3, 4], [0, 0]]


class Attention:
    """One layer's attention over a scattered block table, with NaN in every unwritten slot."""

    def __init__(self, backend, heads=6, kv_heads=2, dim=24):
        self.backend, self.heads, self.kv_heads, self.dim = backend, heads, kv_heads, dim
        self.rng = np.random.default_rng(0)
        self.blocks = self.rng.permutation(20).tolist()
        self.cache = backend.kv_cache(CacheShape(kv_heads, dim, 16), 20)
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
        x = qkv.reshape(count, -1, self.dim).astype(np.float64)
        cos, sin = np.split(self.rope[:count, None], 2, -1)
        first, second = np.split(x, 2, -1)
        rotated = np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        keys = rotated[:, self.heads : -self.kv_heads].repeat(group, 1)
        values = x[:, -self.kv_heads :].repeat(group, 1)
        out = np.zeros((count, self.heads, self.dim))
        for row, (start, end) in enumerate(ranges or [(0, row + 1) for row in range(count)]):
            if start < end:
                scores = np.einsum("hd,khd->hk", rotated[row, : self.heads], keys[start:end])
                weights = np.exp(scores / np.sqrt(self.dim))
                out[row] = np.einsum("hk,khd->hd", weights, values[start:end])
                out[row] /= weights.sum(1, keepdims=True)
        return out.reshape(count, -1)


@pytest.mark.parametrize("shape", [(6, 2, 24), (3, 3, 64), (14, 1, 10)])
def test_causal_attention(backend, shape):
    layer = Attention(backend, *shape)
    qkv = layer.random(275)
    np.testing.assert_allclose(layer.run(qkv, range(275)), layer.expected(qkv), atol=4e-3)


def test_attention_honours_any_key_range(backend):
    layer = Attention(backend)
    qkv = layer.random(290)
    ends = layer.rng.integers(0, 291, 290)
    ranges = [(min(end, row // 20 * 19), end) for row, end in enumerate(ends)]
    actual = layer.run(qkv, range(290), ranges)
    np.testing.assert_allclose(actual, layer.expected(qkv, ranges), atol=4e-3)


def test_attention_is_independent_of_chunking(backend):
    require_exact(backend)
    layer = Attention(backend)
    qkv = layer.random(275)
    cuts = [0, 1, 2, 17, 120, 127, 128, 130, 133, 255, 258, 274, 275]
    parts = [layer.run(qkv[a:b], range(a, b)) for a, b in pairwise(cuts)]
    assert np.array_equal(np.vstack(parts), layer.run(qkv, range(275)))


@pytest.mark.parametrize("context", [5, 13, 125, 254])
def test_a_tree_node_attends_as_in_a_chain_and_its_path_moves_into_place(backend, context):
    parents = [NO_PARENT, 0, 0, 1, 2, 2, 5, 3, 6]
    paths = [[0]]
    for node, parent in enumerate(parents[1:], 1):
        paths.append([*paths[parent], node])
    tree, chain = Attention(backend), Attention(backend)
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


def test_verify_drafts_then_build_mtp_rows(backend):
    # Rows 0-1: a prompt chunk. 2-6: a tree. 7-9: a chain whose first draft is wrong.
    target, head = make_rows(backend, LIMITS), make_rows(backend, LIMITS)
    target.count.write([10])
    target.token_ids.write([1, 2, 10, 11, 12, 13, 14, 20, 21, 22])
    target.parents.write([-1, -1, -1, 2, 2, 3, 4, -1, 7, 8])
    target.positions.write([0, 1, 5, 6, 6, 7, 7, 9, 10, 11])
    target.slots.write(range(100, 110))
    sampled = np.array([[12], [13], [14], [15], [16], [99], [22], [23]])
    samples = Samples(ints(backend, sampled), floats(backend, sampled))
    next_tokens = ints(backend, [2, 3, *[0] * 8])

    count, sampled_rows = ints(backend, [8]), ints(backend, range(2, 10))
    backend.verify_drafts(count, sampled_rows, samples, target, next_tokens)
    no = REJECTED
    assert next_tokens.read(10).tolist() == [2, 3, 12, no, 14, no, 16, 99, no, no]

    hidden_rows, drafting = ints(backend, [0] * 10), ints(backend, [6, 7])
    backend.build_mtp_rows(target, next_tokens, ints(backend, [2]), drafting, head, hidden_rows)
    assert head.count.read(1).tolist() == [6]
    assert hidden_rows.read(6).tolist() == [6, 7, 0, 1, 2, 4]
    assert head.token_ids.read(6).tolist() == [16, 99, 2, 3, 12, 14]
    assert head.positions.read(6).tolist() == [7, 9, 0, 1, 5, 6]
    assert head.slots.read(6).tolist() == [106, 107, 100, 101, 102, 104]
