"""Routing, grouped products, and adding up the experts' results."""

import ml_dtypes
import numpy as np

from fastdeploy_mtp.backend import Activation, Backend, MatrixStack, Routing
from fastdeploy_mtp.backend.block_codes import dequantize
from fastdeploy_mtp.conformance.blocks import random_blocks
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


def _route_row(
    logits: np.ndarray, bias: np.ndarray, rule: Routing, per_row: int
) -> tuple[list[int], np.ndarray]:
    scores = 1 / (1 + np.exp(-logits)) if rule.sigmoid else np.exp(logits) / np.exp(logits).sum()
    ranks = scores + bias
    groups = np.split(np.arange(len(ranks)), rule.groups)
    groups.sort(key=lambda group: -sum(sorted(ranks[group])[-2:]))
    competing = sorted(np.concatenate(groups[: rule.chosen_groups]))
    chosen = sorted(competing, key=lambda expert: -ranks[expert])[:per_row]
    return chosen, scores[chosen] * rule.scale / (scores[chosen].sum() if rule.normalize else 1)


def routing(backend: Backend) -> None:
    rng = np.random.default_rng(0)
    for experts, per_row, rule, spread in [
        (5, 2, Routing(normalize=False), 0),
        (64, 6, Routing(), 0.02),
        (24, 5, Routing(sigmoid=True, scale=2.5, groups=6, chosen_groups=2), 0.5),
    ]:
        logits, bias = rng.normal(size=(7, experts)), rng.normal(0, spread, experts)
        logits[0] = 1  # Without a bias, all tie.
        chosen, weights = (backend.buffer((7, per_row), kind) for kind in ("int32", "float32"))
        count, biases = ints(backend, [7]), floats(backend, bias)
        backend.route(count, floats(backend, logits), biases, rule, chosen, weights)
        expected = [_route_row(row, bias, rule, per_row) for row in logits]
        expect_equal(chosen.read(7), [each for each, _ in expected])
        expect_close(weights.read(7), [each for _, each in expected], rtol=1e-5)

        with np.errstate(invalid="ignore"):
            backend.route(count, floats(backend, logits * np.nan), biases, rule, chosen, weights)
        expect_equal(chosen.read(7), chosen.read(7).clip(0, experts - 1))


def _multiply(
    backend: Backend, x: np.ndarray, stack: MatrixStack, chosen: np.ndarray, outputs: int
) -> np.ndarray:
    out, count = backend.buffer((len(x), chosen.shape[1] * outputs), "float32"), [len(x)]
    rows = floats(backend, x.reshape(len(x), -1))
    backend.grouped_linear(ints(backend, count), rows, stack, ints(backend, chosen), out)
    return out.read(len(x))


def _choices(rng: np.random.Generator, rows: int, among: int, per_row: int) -> np.ndarray:
    return np.array([rng.permutation(among)[:per_row] for _ in range(rows)])


def grouped_products(backend: Backend, bits: int) -> None:
    rng = np.random.default_rng(0)
    for rows, gated, outputs, inputs in [(1, True, 37, 130), (70, False, 70, 45), (9, True, 5, 64)]:
        weights = rng.normal(0, inputs**-0.5, (5, outputs * (1 + gated), inputs))
        weights = weights.astype(ml_dtypes.bfloat16)
        # As in a layer, the gated product's choices share their input.
        chosen, x = _choices(rng, rows, 4, 3), rng.normal(size=(rows, 1 if gated else 3, inputs))
        expected = (weights[chosen].astype(np.float64) @ x[..., None])[..., 0]
        if gated:
            expected = activated(Activation.SILU, *np.split(expected, 2, -1))
        if bits == 16:
            weights[4] = np.nan  # No row chose it.
        stack = backend.matrix_stack(
            iter(weights), 5, bits=bits, gated=Activation.SILU if gated else None
        )
        actual = _multiply(backend, x, stack, chosen, outputs)
        bound = integer_error(bits, gated) or 0.004 * (2 - backend.exact)
        expect_error_below(actual, expected.reshape(rows, -1), bound)


def grouped_blocks(backend: Backend) -> None:
    """With biases, as gpt-oss has, and with each matrix's own order of inputs, as GPTQ has."""
    rng = np.random.default_rng(0)
    for name, rows, activation in [("UINT4", 1, None), ("MXFP4_PAIRS", 40, Activation.SWIGLU_OAI)]:
        weights = [random_blocks(rng, name, 74, 384, is_reordered=not activation) for _ in range(4)]
        biases, chosen = rng.normal(size=(4, 74)), _choices(rng, rows, 4, 2)
        x, values = rng.normal(size=(rows, 1, 384)), np.array([dequantize(w) for w in weights])
        expected = (values[chosen] @ x[..., None])[..., 0] + biases[chosen]
        if activation:
            expected = activated(activation, *np.split(expected, 2, -1))
        stack = backend.matrix_stack(iter(weights), 4, bits=16, gated=activation, biases=biases)
        together = _multiply(backend, x, stack, chosen, outputs := expected.shape[2])
        expect_error_below(together, expected.reshape(rows, -1), 0.015)
        if backend.exact:
            expect_equal(_multiply(backend, x[-1:], stack, chosen[-1:], outputs), together[-1:])


def grouped_alone_and_together(backend: Backend) -> None:
    rng = np.random.default_rng(0)
    x, chosen = rng.normal(size=(90, 200)), _choices(rng, 90, 5, 2)
    for bits in KINDS:
        stack = backend.matrix_stack(
            rng.normal(size=(5, 80, 200)), 5, bits=bits, gated=Activation.SILU
        )
        together = _multiply(backend, x, stack, chosen, 40)
        for count in (1, 2, 17):
            alone = _multiply(backend, x[-count:], stack, chosen[-count:], 40)
            expect_equal(alone, together[-count:])


def weighted_sums(backend: Backend) -> None:
    rng = np.random.default_rng(0)
    parts, weights = rng.normal(size=(4, 3, 1100)), rng.normal(size=(4, 3))
    out = floats(backend, start := rng.normal(size=(4, 1100)))
    inputs = floats(backend, parts.reshape(4, -1)), floats(backend, weights)
    backend.add_weighted(ints(backend, [3]), *inputs, out)
    expect_close(out.read(3), (start + np.einsum("rpc,rp->rc", parts, weights))[:3], atol=1e-5)


CHECKS = [
    Check("experts: routing", routing),
    *(
        Check(f"experts: {KINDS[bits]} grouped products", grouped_products, (bits,))
        for bits in KINDS
    ),
    Check("exact: grouped products in any batch", grouped_alone_and_together, is_exactness=True),
    Check("experts: grouped products of blocks", grouped_blocks),
    Check("experts: weighted sums", weighted_sums),
]
