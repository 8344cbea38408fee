"""Looks for NaN and infinity among stored weights, at about the speed of memory."""

import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.stored_tensor import StoredTensor

# Without the sign, the bits of every finite value are below these.
_LEAST_NOT_FINITE = {
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float32": 0x7F800000,
    "float8_e4m3fn": 0x7F,
}
_VALUES_AT_ONCE = 1 << 18  # The second pass then finds them in the processor's cache.


def check_finite(stored: StoredTensor, values: np.ndarray) -> None:
    """NumPy's isfinite would convert bf16 and FP8 one by one, so this compares their bits."""
    if not (limit := _LEAST_NOT_FINITE.get(values.dtype.name)):
        return
    flat, size = values.ravel(order="K"), values.itemsize
    sign = 1 << (8 * size - 1)
    for start in range(0, flat.size, _VALUES_AT_ONCE):
        part = flat[start : start + _VALUES_AT_ONCE]
        if part.view(f"i{size}").max() >= limit or part.view(f"u{size}").max() >= sign + limit:
            value = next(each for each in part.astype(np.float32) if not np.isfinite(each))
            raise InputError(
                f"{stored} holds {'NaN' if np.isnan(value) else 'infinity'}. The file is damaged, "
                "or the training that wrote it diverged"
            )
