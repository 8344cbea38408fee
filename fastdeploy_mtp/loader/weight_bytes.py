"""How much memory weights take once they are loaded."""

from collections.abc import Callable

from fastdeploy_mtp.backend.blocks import BLOCK_TYPES
from fastdeploy_mtp.host import mebibytes
from fastdeploy_mtp.quantization.settings import WINT4, WINT8, Precision

_QUANTISED_BYTES = {8: 1, 4: 0.5625}  # with the groups' scales


def bytes_per_value(
    name: str,
    dtype: str,
    precision: Precision,
    *,
    in_layer: bool,
    is_quantized: bool = False,
    float_bytes: int = 2,
) -> float:
    """For a stored tensor. `float_bytes` is the back end's, and none has fewer than two."""
    # Packed weights keep their size at any precision.
    if block := BLOCK_TYPES.get(dtype):
        return block.num_bytes / block.size
    if is_quantized:  # A type without kernels is widened.
        return _QUANTISED_BYTES[8]
    if dtype in ("U8", "I8", "I32"):
        return 4 if dtype == "I32" else 1
    of_layer = precision.experts if ".experts." in name else precision.dense
    return _QUANTISED_BYTES.get(of_layer if in_layer else precision.fine, float_bytes)


def quantization_advice(bytes_needed: Callable[[Precision], int], precision: Precision) -> str:
    """Sentences to follow a refusal, on what the smaller precisions need."""
    return "".join(
        f". With quantization wint{each.dense} they need {mebibytes(size)}"
        for each in (WINT8, WINT4)
        if (size := bytes_needed(each)) < bytes_needed(precision)
    )
