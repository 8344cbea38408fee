"""Weight formats: the one that we write, and the names of those that we do not read."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def quantize_int8(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8 with one float32 scale per output row."""
    weight = weight.astype(np.float32)
    scales = np.maximum(np.abs(weight).max(axis=1), np.float32(1e-30)) / np.float32(127)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def dequantize_int8(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) * scales[:, None]


def name_quantization(settings: Mapping[str, Any]) -> str:
    """What a checkpoint's quantization_config calls itself."""
    keys = ("quant_method", "quantization", "dense_quant_type", "moe_quant_type", "quant_algo")
    names = [str(settings[key]).upper() for key in keys if settings.get(key)]
    return ", ".join(names) or "an unnamed method"
