"""Takes blocks apart with NumPy. The `cpu` back end does the same natively, and far quicker."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from fastdeploy_mtp.backend.blocks import BadScaleError, BlockQuantized

_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], "f4")
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_LEVELS = {"IQ4_NL": _IQ4, "IQ4_XS": _IQ4, "MXFP4": _E2M1, "MXFP4_PAIRS": _E2M1, "E4M3": E4M3}
_ROWS_AT_ONCE = 1024


class Codes(NamedTuple):
    codes: np.ndarray  # uint8 [rows, stored columns]
    scales: np.ndarray  # float32 [rows, groups]
    minima: np.ndarray
    levels: np.ndarray | None  # by code, unless a code is its own level


def split_blocks(weight: BlockQuantized) -> Codes:
    blocks, name = weight.blocks(), weight.type.name
    with np.errstate(over="ignore", invalid="ignore"):
        scales, minima = _scales(name, blocks)
    if not np.isfinite(scales).all() or not np.isfinite(minima).all():
        raise BadScaleError
    parts = (each.reshape(len(blocks), -1) for each in (_codes(name, blocks), scales, minima))
    codes, scales, minima = parts
    return Codes(codes, scales, minima, _LEVELS.get(name))


def dequantize(weight: BlockQuantized) -> np.ndarray:
    out = np.empty(weight.shape, np.float32)
    order = np.arange(weight.inputs) if weight.input_order is None else weight.input_order
    columns = np.argsort(order, kind="stable")[-weight.inputs :]
    parts = (
        BlockQuantized(weight.type, [piece], weight.inputs)[start : start + _ROWS_AT_ONCE]
        for piece in weight.pieces
        for start in range(0, len(piece.rows), _ROWS_AT_ONCE)
    )
    done = 0
    for codes, scales, minima, levels in map(split_blocks, parts):
        grouped = (codes if levels is None else levels[codes]).reshape(*scales.shape, -1)
        values = (grouped * scales[..., None] - minima[..., None]).reshape(len(codes), -1)
        out[done : (done := done + len(codes))] = values[:, columns]
    return out


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each run of bytes gives all their lowest fields, then all their next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(*data.shape[:2], -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(*data.shape[:2], -1)


def _codes(name: str, b: np.ndarray) -> np.ndarray:
    match name:
        case "Q4_0" | "Q4_1" | "IQ4_NL" | "MXFP4":
            return _fields(b[..., -16:], 4, 16)
        case "Q5_0" | "Q5_1":
            return _fields(b[..., -16:], 4, 16) | _fields(b[..., -20:-16], 1, 1) << 4
        case "Q8_0":
            return b[..., 2:] ^ 128
        case "Q4_K":
            return _fields(b[..., 16:], 4, 32)
        case "Q5_K":
            return _fields(b[..., 48:], 4, 32) | _fields(b[..., 16:48], 1, 32) << 4
        case "Q6_K":
            return _fields(b[..., :128], 4, 64) | _fields(b[..., 128:192], 2, 32) << 4
        case "IQ4_XS":
            return _fields(b[..., 8:], 4, 16)
        case "MXFP4_PAIRS":
            return _fields(b[..., 1:], 4, 1)
        case "UINT4":
            return _fields(b[..., 4:], 4, 1)
    return b[..., 4:]


def _scales(name: str, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def half(offset: int) -> np.ndarray:
        return b[..., offset : offset + 2].view(np.float16).astype(np.float32)

    match name:
        case "Q4_1" | "Q5_1":
            return half(0), -half(2)
        case "Q4_K" | "Q5_K":
            first, last = b[..., 4:12], _fields(b[..., 12:16], 4, 4)
            # Each holds four scales, and then four minima.
            both = np.concatenate([first & 63, last | first >> 6 << 4], 2)
            scales, minima = both.reshape(*b.shape[:2], 2, 2, 4).transpose(3, 0, 1, 2, 4)
            return half(0)[..., None] * scales, half(2)[..., None] * minima
        case "Q6_K":
            scales = half(208) * b[..., 192:208].view(np.int8)
        case "IQ4_XS":
            codes = _fields(b[..., 4:8], 4, 1) | _fields(b[..., 2:4], 2, 1) << 4
            scales = half(0) * (codes.view(np.int8) - 32)
        case "MXFP4" | "MXFP4_PAIRS":
            scales = np.ldexp(np.float32(1), b[..., :1].astype(np.int32) - 127)
        case "UINT4" | "UINT8" | "E4M3":
            scales = (b[..., :4].view(np.uint32) >> 8 << 8).view(np.float32)
            return scales, scales * b[..., :1]
        case _:
            scales = half(0)
    return scales, scales * {"Q4_0": 8, "Q5_0": 16, "Q6_K": 32, "Q8_0": 128}.get(name, 0)
