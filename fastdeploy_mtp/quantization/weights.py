"""The integer weights of trained heads and of every back end but `cpu`, and published FP8."""

import numpy as np

from fastdeploy_mtp.backend.block_codes import E4M3

INT4_GROUP = 32
_ROWS_AT_ONCE = 64  # Temporaries then stay in the processor's cache.


def quantize_int8(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8 with one float32 scale per output row."""
    weight = weight.astype(np.float32)
    scales = np.maximum(np.abs(weight).max(axis=1), np.float32(1e-30)) / np.float32(127)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def quantize_int4(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A code in each byte, and a float32 scale for each group of a row.

    A weight is (code - 8) times its scale. Rows are padded with zeros to whole groups.
    """
    padded = np.pad(weight, ((0, 0), (0, -weight.shape[1] % INT4_GROUP)))
    groups = padded.reshape(len(weight), -1, INT4_GROUP)
    codes = np.empty(padded.shape, np.uint8)
    scales = np.empty(groups.shape[:2], np.float32)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        part = groups[rows].astype(np.float32)
        # The value furthest from zero gets code 0, on the side that has one level more.
        high, low = np.maximum(part.max(2), 1e-30), part.min(2)
        levels = np.rint(part * (-8 / np.where(high > -low, high, low))[..., None]).clip(max=7)
        scales[rows] = (levels * part).sum(2) / np.maximum((levels * levels).sum(2), 1)
        codes[rows] = (levels + 8).reshape(len(part), -1)
    return codes, scales


def dequantize_int8(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) * scales[:, None]


def dequantize_fp8(
    values: np.ndarray, scales: np.ndarray, block: tuple[int, int], rows: np.ndarray | None = None
) -> np.ndarray:
    """`scales` has a factor for each block. The last blocks of a row or column may be short.

    `values` may be only some `rows` of the matrix that the scales are for.
    """
    weight = np.empty(values.shape, np.float32)
    scale_rows = (np.arange(len(values)) if rows is None else rows) // block[0]
    for start in range(0, len(values), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        factors = scales[scale_rows[part]].repeat(block[1], 1)[:, : values.shape[1]]
        np.multiply(E4M3.take(values[part].view(np.uint8)), factors, out=weight[part])
    return weight
