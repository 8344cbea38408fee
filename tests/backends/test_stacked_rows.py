"""The CPU kernels read floats where they lie, in any type, and notice what is not finite."""

import ml_dtypes
import numpy as np
import pytest

from fastdeploy_mtp.backend import Activation
from fastdeploy_mtp.backend.blocks import Piece
from fastdeploy_mtp.backend.stacked_rows import NotFiniteError, StackedRows, TakesStackedRows
from fastdeploy_mtp.conformance.layers import multiply

pytestmark = pytest.mark.parametrize("bits", [16, 8, 4])
DTYPES = ["bfloat16", "float16", "float32"]


@pytest.fixture
def backend(backend):
    if not isinstance(backend, TakesStackedRows):
        pytest.skip("this back end is given whole arrays")
    return backend


def test_pieces_give_the_bits_of_their_copy(backend, bits):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 77))
    for dtype in DTYPES:
        arrays = [rng.normal(size=(rows, 90)).astype(dtype)[:, 5:82] for rows in (150, 40)]
        pieces = [Piece(arrays[0], rng.permutation(150)[:111]), Piece(arrays[1], np.arange(1, 40))]
        copy = np.concatenate([array[rows] for array, rows in pieces]).astype(np.float32)
        in_place, copied = (
            multiply(backend, x, backend.matrix(each, bits=bits, gated=Activation.SILU), 75)
            for each in (StackedRows(copy.shape, pieces.copy), copy)
        )
        assert np.array_equal(in_place, copied)


def test_any_weight_that_is_not_finite_is_noticed(backend, bits):
    rng = np.random.default_rng(0)
    for dtype in DTYPES:
        good = rng.normal(size=(70, 77)).astype(dtype)
        good[3, 3] = -min(1e30, float(ml_dtypes.finfo(dtype).max))
        backend.matrix(StackedRows.of(good), bits=bits)
        for value, place in zip((np.nan, np.inf, -np.inf), (0, 3000, -1), strict=True):
            (bad := good.copy()).flat[place] = value
            with pytest.raises(NotFiniteError):
                backend.matrix(StackedRows.of(bad), bits=bits)
