"""Every back end and instruction set against NumPy. Attention, sampler and masks have own files."""

import ml_dtypes
import numpy as np
import pytest
from scipy.linalg import hadamard

from fastdeploy_mtp.backend import (
    REJECTED,
    Norm,
    Samples,
    create_backend,
    filled_buffer,
)
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.models.layers import Limits
from fastdeploy_mtp.models.rows import make_rows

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
