"""Products and embeddings of weights that keep their published codes."""

import numpy as np

from fastdeploy_mtp.backend import Backend, Norm
from fastdeploy_mtp.backend.block_codes import dequantize
from fastdeploy_mtp.backend.blocks import BLOCK_TYPES, BadScaleError, BlockQuantized, with_scales
from fastdeploy_mtp.conformance.layers import multiply, normed
from fastdeploy_mtp.conformance.support import (
    Check,
    expect_close,
    expect_equal,
    expect_error_below,
    floats,
    ints,
)

# Where a block has its fp16 numbers, if that is not only at its start.
_HALVES = {"Q6_K": [208], **{name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}}


def random_blocks(
    rng: np.random.Generator, name: str, outputs: int, inputs: int, is_reordered: bool = False
) -> BlockQuantized:
    """Any bytes make a block, once its scales are finite."""
    kind = BLOCK_TYPES[name]
    if name in ("UINT4", "UINT8", "E4M3"):
        codes = rng.integers(0, 256, (outputs, inputs * kind.bits // 8), np.uint8)
        codes[(codes & 127 == 127) & (name == "E4M3")] = 0  # They are NaN.
        scales = rng.normal(0, 0.01, (outputs, inputs // 128))
        zeros = rng.integers(0, 1 if name == "E4M3" else 1 << kind.bits, scales.shape)
        kind, blocks = with_scales(name, codes, scales, zeros)
    else:
        blocks = rng.integers(0, 256, (outputs, inputs // kind.size, kind.num_bytes), np.uint8)
        if name.startswith("MXFP4"):
            blocks[..., 0] = rng.integers(112, 124, blocks.shape[:2])
        for at in () if name.startswith("MXFP4") else _HALVES.get(name, [0]):
            blocks[..., at : at + 2].view(np.float16)[:] = rng.normal(
                0, 0.01, (*blocks.shape[:2], 1)
            )
    order = rng.permutation(inputs) if is_reordered else None
    return BlockQuantized.of(kind, blocks.reshape(outputs, -1), inputs, order)


def products(backend: Backend, name: str) -> None:
    rng = np.random.default_rng(0)
    whole, before = random_blocks(rng, name, 140, 768), backend.weight_bytes
    table, ids = backend.matrix(whole, bits=16), [139, 0, 70]
    expect_equal(backend.weight_bytes - before < 256 * 768 * (whole.type.bits + 6) / 8, True)
    out = backend.buffer((3, 768), "float32")
    backend.embed(ints(backend, [3]), table, ints(backend, ids), out)
    expect_error_below(out.read(3), dequantize(whole)[ids], 1e-3)

    # As tensor parallelism cuts it, inside blocks, and with its rows in another order.
    weight = whole[rng.permutation(140)[:45]].with_inputs(slice(270, 701))
    x, bias, gain = rng.normal(size=(37, 431)), rng.normal(size=45), rng.normal(1, 0.1, 431)
    x[0] = 1  # Sums in 16 bits must not overflow.
    matrix, norm = backend.matrix(weight, bits=16, bias=bias), Norm(floats(backend, gain), 1e-5)
    together = multiply(backend, x, matrix, 45, norm=norm)
    expect_error_below(together, normed(x, gain) @ dequantize(weight).T + bias, 0.012)
    for count in (1, 3, 7) if backend.exact else ():
        expect_equal(multiply(backend, x[-count:], matrix, 45, norm=norm), together[-count:])


def largest_sums(backend: Backend) -> None:
    """Every code is the highest, and so is every input."""
    for name in ("Q4_0", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4", "UINT8"):
        weight = random_blocks(np.random.default_rng(0), name, 8, 256)
        blocks = weight.pieces[0].array.reshape(8, -1, weight.type.num_bytes)
        blocks[..., slice(192) if name == "Q6_K" else slice(4, None)] = 255
        x = np.tile([[1.0, 1.0], [1.0, 0.0], [-1.0, -1.0]], (6, 128))
        for rows in (x[:3], x):
            actual = multiply(backend, rows, backend.matrix(weight, bits=16), 8)
            expect_error_below(actual, rows @ dequantize(weight).T, 0.02)


def side_by_side(backend: Backend) -> None:
    """Projections of different types fill one buffer."""
    rng = np.random.default_rng(0)
    weights = random_blocks(rng, "Q4_K", 37, 256), random_blocks(rng, "UINT4", 70, 256, True)
    x, out = rng.normal(size=(5, 256)), floats(backend, np.full((5, 110), 7))
    for weight, first in zip(weights, (0, 37), strict=True):
        matrix = backend.matrix(weight, bits=16)
        backend.linear(ints(backend, [5]), floats(backend, x), matrix, out, first_column=first)
    for weight, actual in zip(weights, np.split(out.read(5), [37, 107], 1), strict=False):
        expect_error_below(actual, x @ dequantize(weight).T, 0.012)
    expect_close(out.read(5)[:, 107:], 7)


def bad_scales(backend: Backend) -> None:
    weight = random_blocks(np.random.default_rng(0), "Q8_0", 8, 64)
    weight.pieces[0].array[5, 34:36] = 255
    with np.testing.assert_raises(BadScaleError):
        backend.matrix(weight, bits=16)


CHECKS = [
    *(Check(f"blocks: {name}", products, (name,)) for name in BLOCK_TYPES),
    Check("blocks: the largest sums", largest_sums),
    Check("blocks: products side by side", side_by_side),
    Check("blocks: a scale that is NaN", bad_scales),
]
