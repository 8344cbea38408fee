"""Checks that this card gives a product the same bits with every size of tile.

Exactness rests on that. NVIDIA does not promise it, and Triton's interpreter cannot show it.
"""

import logging

import numpy as np

from fastdeploy_mtp.backend import filled_buffer

from .adapter import CudaBackend

_ROWS = (16, 64, 257)  # one for each tile
_OUTPUTS, _INPUTS = 128, 512

_logger = logging.getLogger("fastdeploy_mtp")


def choose_tiles(backend: CudaBackend, bits: int = 16) -> None:
    """`bits` is that of most of the model's weights."""
    before = backend.weight_bytes, backend.buffer_bytes
    if not _tiles_agree(backend, bits):
        backend.has_one_tile = True
        backend.exact = _tiles_agree(backend, bits)
        _logger.warning(
            "This card's products depend on the size of their tiles. %s",
            "To stay exact, all will use one size, which is slower."
            if backend.exact
            else "A request's last bits may therefore depend on its batch and its drafts.",
        )
    backend.weight_bytes, backend.buffer_bytes = before


def _tiles_agree(backend: CudaBackend, bits: int) -> bool:
    """In plain products, and in those of experts."""
    rng, most = np.random.default_rng(0), max(_ROWS)
    weight = rng.standard_normal((_OUTPUTS, _INPUTS), np.float32)
    matrix, stack = backend.matrix(weight, bits=bits), backend.matrix_stack([weight], 1, bits=bits)
    x = filled_buffer(backend, rng.standard_normal((most, _INPUTS), np.float32))
    count, chosen = backend.buffer((1,), "int32"), backend.buffer((most, 1), "int32")
    plain, grouped = (backend.buffer((most, _OUTPUTS), "float32") for _ in range(2))
    results = set()
    for rows in _ROWS:
        count.write([rows])
        backend.linear(count, x, matrix, plain)
        backend.grouped_linear(count, x, stack, chosen, grouped)
        results.add(b"".join(out.read(min(_ROWS)).tobytes() for out in (plain, grouped)))
    return len(results) == 1
