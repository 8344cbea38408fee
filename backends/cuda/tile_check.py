"""Checks that this card gives a product the same bits with every size of tile.

Exactness rests on that. NVIDIA does not promise it, and Triton's interpreter cannot show it.
"""

import logging

import numpy as np

from fastdeploy_mtp.backend import filled_buffer

from .adapter import CudaBackend

_ROWS = (16, 64, 257)  # one for each tile
_OUTPUTS, _INPUTS = 128, 512


def choose_tiles(backend: CudaBackend) -> None:
    rng, before = np.random.default_rng(0), (backend.weight_bytes, backend.buffer_bytes)
    matrix = backend.matrix(rng.standard_normal((_OUTPUTS, _INPUTS), np.float32), bits=16)
    x = filled_buffer(backend, rng.standard_normal((max(_ROWS), _INPUTS), np.float32))
    count, out = backend.buffer((1,), "int32"), backend.buffer((max(_ROWS), _OUTPUTS), "float32")
    results = set()
    for rows in _ROWS:
        count.write([rows])
        backend.linear(count, x, matrix, out)
        results.add(out.read(min(_ROWS)).tobytes())
    backend.weight_bytes, backend.buffer_bytes = before
    if len(results) > 1:
        backend.has_one_tile = True
        logging.getLogger("fastdeploy_mtp").warning(
            "This card's products depend on the size of their tiles. To stay exact, all will use "
            "one size, which is slower."
        )
