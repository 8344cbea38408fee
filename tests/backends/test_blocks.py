"""The checks of blocks compare with our NumPy decoding, so that is compared with gguf's."""

import gguf
import numpy as np
import pytest

from fastdeploy_mtp.backend.block_codes import dequantize
from fastdeploy_mtp.backend.blocks import BLOCK_TYPES
from fastdeploy_mtp.conformance.blocks import random_blocks


@pytest.mark.parametrize("name", [n for n in BLOCK_TYPES if hasattr(gguf.GGMLQuantizationType, n)])
def test_blocks_are_decoded_as_gguf_decodes_them(name):
    weight = random_blocks(np.random.default_rng(0), name, 1100, 512)
    expected = gguf.dequantize(weight.pieces[0].array, gguf.GGMLQuantizationType[name])
    np.testing.assert_allclose(dequantize(weight), expected, rtol=1e-6, atol=1e-6)
    rows, kept = np.array([9, 2, 1099]), slice(250, 300)
    np.testing.assert_array_equal(
        dequantize(weight[rows].with_inputs(kept)), dequantize(weight)[rows, kept]
    )
