"""The 8-bit weight format of trained heads and of every back end but `cpu`."""

import numpy as np


def quantize_int8(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8 with one float32 scale per output row."""
    weight = weight.astype(np.float32)
    scales = np.maximum(np.abs(weight).max(axis=1), np.float32(1e-30)) / np.float32(127)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def dequantize_int8(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) * scales[:, None]
