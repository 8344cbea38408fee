"""Products, embeddings, norms and recorded passes."""

import functools
import itertools
from typing import Any

import ml_dtypes
import numpy as np

from fastdeploy_mtp.backend import Activation, Backend, Matrix, Norm
from fastdeploy_mtp.conformance.support import (
    KINDS,
    Check,
    activated,
    expect_close,
    expect_equal,
    expect_error_below,
    floats,
    integer_error,
    ints,
)


def normed(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * gain


def multiply(
    backend: Backend,
    x: np.ndarray,
    matrix: Matrix,
    outputs: int,
    start: np.ndarray | None = None,
    **options: Any,
) -> np.ndarray:
    out = floats(backend, np.zeros((len(x), outputs)) if start is None else start)
    backend.linear(ints(backend, [len(x)]), floats(backend, x), matrix, out, **options)
    return out.read(len(x))


def products(backend: Backend, bits: int, gated: bool, rounds_twice: bool = True) -> None:
    """A stock bf16 product, which no exact back end uses, also rounds its result to bf16."""
    bound = integer_error(bits, gated) or 0.004 * (1 + (rounds_twice and not backend.exact))
    fewest = 40 if bits == 4 else 1  # The error of one 4-bit result says nothing.
    for rows, outputs, inputs in [(1, fewest, 3), (5, 37, 130), (61, 64, 1200), (70, 150, 600)]:
        rng = np.random.default_rng(0)
        shape = outputs * (1 + gated), inputs
        weight = rng.normal(0, inputs**-0.5, shape).astype(ml_dtypes.bfloat16)
        bias, gain = rng.normal(size=len(weight)), rng.normal(1, 0.1, inputs)
        x, residual = rng.normal(size=(rows, inputs)), rng.normal(size=(rows, outputs))
        expected = normed(x, gain) @ weight.astype(np.float64).T + bias
        if gated:
            expected = activated(Activation.SILU, *np.split(expected, 2, axis=1))

        matrix = backend.matrix(
            weight, bits=bits, gated=Activation.SILU if gated else None, bias=bias
        )
        norm = Norm(floats(backend, gain), 1e-5)
        actual = multiply(backend, x, matrix, outputs, residual, norm=norm, accumulate=True)
        expect_error_below(actual - residual, expected, bound)


def activations(backend: Backend) -> None:
    """In a product and on their own, with gates far beyond where they saturate."""
    rng = np.random.default_rng(0)
    x = rng.normal(0, np.c_[[1, 4, 300, 1e5]], (4, 74)).astype(ml_dtypes.bfloat16).astype(float)
    gates, ups = np.split(x, 2, 1)
    for activation in Activation:
        expected = activated(activation, gates, ups)
        matrix = backend.matrix(np.eye(74), bits=16, gated=activation)
        expect_close(multiply(backend, x, matrix, 37), expected, rtol=1e-4, atol=1e-4)
        count, out = ints(backend, [4]), backend.buffer((4, 37), "float32")
        backend.gate(count, floats(backend, gates), activation, floats(backend, x), out, 37)
        expect_close(out.read(4), expected, rtol=1e-4, atol=1e-4)


def scaling_and_scattering(backend: Backend) -> None:
    rng = np.random.default_rng(0)
    x, factors = rng.normal(0, np.c_[[1, 40, 1e4, 1]], (4, 1300)), rng.normal(size=(4, 1))
    count, buffer = ints(backend, [3]), floats(backend, x)
    backend.scale_rows(count, buffer, floats(backend, factors), 1201)
    x[:, :1201] *= factors
    expect_close(buffer.read(3), x[:3], rtol=1e-5)
    out = floats(backend, expected := rng.normal(size=(6, 1300)))
    backend.scatter_rows(count, buffer, ints(backend, [5, -1, 0, 2]), out)
    expected[[5, 0]] = x[[0, 2]]
    expect_close(out.read(6), expected, rtol=1e-5)
    backend.soft_cap(count, buffer, 30)
    expect_close(buffer.read(3), 30 * np.tanh(x[:3] / 30), atol=2e-5)


def extreme_products(backend: Backend) -> None:
    rng = np.random.default_rng(0)
    weight = np.vstack([np.ones(256), -np.ones(256), rng.choice([-1.0, 1.0], 256)])
    x = np.vstack([weight, np.tile([1.0, 0.0], 128), np.tile([0.505, 0.495], 128), np.zeros(256)])
    # A back end may rotate groups of 64 before it rounds them.
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)
    for rotation in (np.eye(256), np.kron(np.eye(4), hadamard / 8)):
        actual = multiply(backend, x @ rotation, backend.matrix(weight @ rotation, bits=8), 3)
        expect_close(actual, x @ weight.T, rtol=0.01, atol=1)


def uneven_groups(backend: Backend) -> None:
    """Each row of x reads one group of weights, which must have a scale of its own."""
    rng = np.random.default_rng(0)
    x = np.kron(np.eye(4), np.ones(64)) * rng.normal(size=256)
    weight = rng.normal(size=(400, 256)) * np.repeat([100, 1, 0, 0.01], 64)
    actual = multiply(backend, x, backend.matrix(weight, bits=4), 400)
    for row in (0, 1, 3):
        expect_error_below(actual[row], weight @ x[row], 0.1)
    expect_close(actual[2], np.zeros(400), atol=1e-6)


def outlier(backend: Backend) -> None:
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(32, 1024)), rng.normal(size=(1, 1024))
    x[0, 5], weight[:, :64] = 1e4, 0
    actual = multiply(backend, x, backend.matrix(weight, bits=8), 32)
    expect_error_below(actual, x @ weight.T, 0.02)


def product_alone_and_together(backend: Backend, bits: int) -> None:
    rng = np.random.default_rng(0)
    matrix = backend.matrix(
        rng.normal(size=(200, 777)), bits=bits, gated=Activation.SILU if bits == 8 else None
    )
    x, norm = rng.normal(size=(270, 777)), Norm(floats(backend, rng.normal(size=777)), 1e-5)
    outputs = 200 // (1 + (bits == 8))
    together = multiply(backend, x, matrix, outputs, norm=norm)
    for count in (1, 2, 3, 7, 16, 17, 64, 65, 140):
        expect_equal(multiply(backend, x[-count:], matrix, outputs, norm=norm), together[-count:])


def embeddings(backend: Backend) -> None:
    for bits, width in itertools.product((16, 8), (45, 128)):
        table = np.random.default_rng(0).normal(size=(70, width)).astype(np.float16)
        ids, out = [69, 0, 33, 33], backend.buffer((4, width), "float32")
        backend.embed(ints(backend, [4]), backend.matrix(table, bits=bits), ints(backend, ids), out)
        expect_error_below(out.read(4), table[ids].astype(np.float32), 0.01 if bits == 8 else 0.002)
        # A rotation adds up the rounding of 64 weights, so a whole group has a longer tail.
        expect_close(out.read(4), table[ids], atol=0.025 if width < 64 else 0.035)


def norms_and_gather(backend: Backend) -> None:
    rng = np.random.default_rng(0)
    x, y, gains = rng.normal(size=(20, 37)), rng.normal(size=(20, 37)), rng.normal(size=(2, 37))
    first, second = (Norm(floats(backend, gain), 1e-5) for gain in gains)
    order = rng.permutation(20)
    count, xs, ys = ints(backend, [19]), floats(backend, x), floats(backend, y)

    out = backend.buffer((20, 37), "float32")
    backend.rms_norm(count, xs, first, out)
    expect_close(out.read(19), normed(x, gains[0])[:19], rtol=1e-5)
    backend.gather_rows(count, xs, ints(backend, order), out)
    expect_close(out.read(19), x[order[:19]], rtol=1e-6)
    expect_equal(out.read(20)[19], np.zeros(37))

    joined = backend.buffer((20, 74), "float32")
    backend.mtp_norm_concat(count, xs, first, ys, ints(backend, order), second, joined)
    expected = np.hstack([normed(x, gains[0]), normed(y[order], gains[1])])
    expect_close(joined.read(19), expected[:19], rtol=1e-5)


def head_norms(backend: Backend) -> None:
    rng = np.random.default_rng(0)
    for first, heads, dim, width in [(0, 5, 12, 84), (6, 1, 37, 43), (0, 40, 128, 5200)]:
        x, gain = rng.normal(size=(4, width)), rng.normal(size=(heads, dim))
        buffer, part = floats(backend, x), slice(first, first + gain.size)
        backend.norm_heads(ints(backend, [3]), buffer, Norm(floats(backend, gain), 1e-5), first)
        x[:, part] = normed(x[:, part].reshape(4, heads, dim), gain).reshape(4, -1)
        expect_close(buffer.read(3), x[:3], rtol=1e-5)


def replay(backend: Backend) -> None:
    """Every count is run twice, as a back end may treat a first run apart."""
    rng = np.random.default_rng(0)
    count, x, out = ints(backend, [1]), *(backend.buffer((20, 8), "float32") for _ in range(2))
    matrix = backend.matrix(rng.normal(size=(8, 8)), bits=16)
    run = backend.record(lambda: backend.linear(count, x, matrix, out, accumulate=True))
    for rows in (2, 20, 0, 1, 2, 20, 0, 1):
        values, start = rng.normal(size=(2, 20, 8)).astype(np.float32)
        x.write(values)
        out.write(start)
        count.write([rows])
        run()
        count.write([0])  # This must not reach the pass before it.
        if rows:
            expected = multiply(backend, values[:rows], matrix, 8, start[:rows], accumulate=True)
            expect_equal(out.read(rows), expected)


CHECKS = [
    *(
        Check(f"{KINDS[bits]} {'gated ' * gated}products", products, (bits, gated))
        for bits, gated in itertools.product(KINDS, (False, True))
    ),
    Check("wint8 products at the extremes", extreme_products),
    Check("wint4 products over uneven groups", uneven_groups),
    Check("an outlier leaves the rest of its row", outlier),
    *(
        Check(
            f"exact: {KINDS[bits]} products in any batch",
            product_alone_and_together,
            (bits,),
            is_exactness=True,
        )
        for bits in KINDS
    ),
    Check("activations", activations),
    Check("scaling, capping and scattering rows", scaling_and_scattering),
    Check("embeddings", embeddings),
    Check("norms and gathering", norms_and_gather),
    Check("norms of heads", head_norms),
    Check("a recorded pass on new rows", replay),
]
