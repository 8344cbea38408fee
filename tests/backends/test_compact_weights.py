"""The cpu back end keeps the value of a bf16 weight, in whichever format it holds it."""

import ml_dtypes
import numpy as np
import pytest

from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.conformance.layers import multiply
from fastdeploy_mtp.conformance.support import ints
from fastdeploy_mtp_backends.cpu import available_isas

SHAPE = 75, 333


def with_outliers(rng):
    weights = rng.normal(size=SHAPE) * 10.0 ** rng.integers(-6, 6, (SHAPE[0], 1))
    weights.flat[rng.choice(weights.size, 30)] *= rng.choice([1e-8, 1e-5, 40], 30)
    return weights


def pruned(rng):
    return rng.normal(size=SHAPE) * (rng.random(SHAPE) < 0.5) * (rng.random((SHAPE[0], 1)) < 0.9)


def of_every_size(rng):
    return rng.normal(size=SHAPE) * 2.0 ** rng.integers(-20, 20, SHAPE)


def beyond_scaling(rng):
    weights = rng.normal(size=SHAPE) * 1e20
    weights[-1, -1] = 1e-30
    return weights


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize(
    ("make", "is_compact"),
    [(with_outliers, True), (pruned, True), (of_every_size, False), (beyond_scaling, False)],
)
def test_weights_come_back_whole_from_products_and_embeddings(isa, make, is_compact):
    backend = create_backend(EngineConfig("unused", backend="cpu", cpu_isa=isa, num_threads=3))
    weights = make(np.random.default_rng(0)).astype(ml_dtypes.bfloat16)
    matrix, (outputs, inputs) = backend.matrix(weights, bits=16), SHAPE
    size = backend.weight_bytes
    backend.matrix_stack([weights], 1, bits=16)  # never compact
    assert (size < 0.8 * (backend.weight_bytes - size)) == (is_compact and isa == "avx512")

    expected, rows = weights.astype(np.float32), backend.buffer(SHAPE, "float32")
    backend.embed(ints(backend, [outputs]), matrix, ints(backend, list(range(outputs))), rows)
    assert np.array_equal(rows.read(outputs), expected)
    assert np.array_equal(multiply(backend, np.eye(inputs), matrix, outputs), expected.T)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38, 1e-39, -0.0])
def test_an_odd_weight_spoils_no_other(odd):
    backend = create_backend(EngineConfig("unused", backend="cpu"))
    weights = np.random.default_rng(0).normal(size=SHAPE).astype(ml_dtypes.bfloat16)
    weights[3, 5] = odd
    matrix, rows = backend.matrix(weights, bits=16), backend.buffer(SHAPE, "float32")
    backend.embed(ints(backend, [len(weights)]), matrix, ints(backend, [*range(SHAPE[0])]), rows)
    assert np.array_equal(rows.read(len(weights)), weights.astype(np.float32), equal_nan=True)
