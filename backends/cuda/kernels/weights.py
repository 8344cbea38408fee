"""How a matrix lies on the card, and how a kernel turns a tile of it into bf16."""

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from fastdeploy_mtp.backend import Activation, Weight
from fastdeploy_mtp.backend.block_codes import Codes, split_blocks
from fastdeploy_mtp.backend.blocks import BlockQuantized
from fastdeploy_mtp.quantization.weights import quantize_int4, quantize_int8

from . import Array

TILE = 64  # Weights are stored as contiguous squares of this many outputs and inputs.
WIDEST = 2 * TILE
_TILE = tl.constexpr(TILE)


class Coding(NamedTuple):
    """A tile of codes holds their low four bits, their other bits, fp16 scales, and fp16 minima."""

    bits: int
    group: int = 32  # the weights that share a scale
    zero: int | None = None  # the level that means 0, unless each group has a minimum
    levels: str | None = None


_CODINGS = {
    "Q4_0": Coding(4, zero=8),
    "Q5_0": Coding(5, zero=16),
    "Q6_K": Coding(6, 16, zero=32),
    "Q8_0": Coding(8, zero=128),
    "E4M3": Coding(8, zero=0, levels="e4m3"),
    **dict.fromkeys(["IQ4_NL", "IQ4_XS"], Coding(4, zero=0, levels="iq4")),
    **dict.fromkeys(["MXFP4", "MXFP4_PAIRS"], Coding(4, zero=0, levels="e2m1")),
}


class Packed(NamedTuple):
    tiles: np.ndarray  # [output tiles, input tiles, ...] of bf16, int8, or uint8 with a coding
    factors: np.ndarray  # float32: each output's scale, then each output's bias
    order: np.ndarray | None  # the input of each column of the tiles, or -1


class Weights(NamedTuple):
    """In a stack, the arrays have one more axis in front."""

    tiles: Array
    factors: Array
    order: Array | None
    outputs: int
    inputs: int
    activation: int | None  # the value of a gated matrix's Activation
    coding: Coding | None

    @classmethod
    def of(
        cls, arrays: Sequence[Array], weight: Weight, bits: int, gated: Activation | None
    ) -> "Weights":
        (outputs, inputs), (tiles, factors, *rest) = weight.shape, arrays
        order = rest[0] if rest else None
        sizes, activation = (outputs >> bool(gated), inputs), gated.value if gated else None
        return cls(tiles, factors, order, *sizes, activation, _coding_of(weight, bits))


def _coding_of(weight: Weight, bits: int) -> Coding | None:
    if isinstance(weight, BlockQuantized):
        return _CODINGS.get(weight.type.name, Coding(weight.type.bits))
    return _CODINGS["Q4_0"] if bits == 4 else None


def pack(weight: Weight, bits: int, is_gated: bool, bias: np.ndarray | None) -> Packed:
    """A gate is put next to its up row, so that one program holds both."""
    rows = np.arange(len(weight)).reshape(2, -1).T.ravel() if is_gated else slice(None)
    coding, order = _coding_of(weight, bits), None
    factors = np.zeros((2, len(weight) + -len(weight) % WIDEST), np.float32)

    def padded(values: np.ndarray, in_tile: int = TILE) -> np.ndarray:
        padding = (0, factors.shape[1] - len(values)), (0, -values.shape[1] % in_tile)
        return np.pad(values[rows], padding)

    if isinstance(weight, BlockQuantized):
        split = split_blocks(weight)
        if weight.input_order is not None:
            order = np.pad(weight.input_order, (0, -weight.columns % TILE), constant_values=-1)
    elif coding:
        codes, steps = quantize_int4(weight)
        split = Codes(codes, steps, steps, None)
    elif bits == 8:
        values, factors[0] = quantize_int8(padded(weight))
    else:
        values, factors[0] = padded(weight).astype(ml_dtypes.bfloat16), 1
    if coding:
        # Blocks of padding are left out, so that the inputs alone give the number of tiles.
        groups = -(-(weight.shape[1] if order is None else len(order)) // coding.group)
        repeats = split.codes.shape[1] // split.scales.shape[1] // coding.group
        numbers = [split.scales, split.minima][: 1 + (coding.zero is None)]
        numbers = [padded(n.repeat(repeats, 1)[:, :groups], TILE // coding.group) for n in numbers]
        factors[0] = np.maximum(np.abs(numbers).max((0, 2)), 1e-30)
        codes = padded(split.codes[:, : groups * coding.group])
        planes = [
            _joined(codes & 15, 4),
            *([_joined(codes >> 4, coding.bits - 4)] if coding.bits > 4 else []),
        ]
        planes += [
            (each / factors[0, :, None]).astype(np.float16).view(np.uint8) for each in numbers
        ]
        count = codes.shape[1] // TILE
        tiles = np.concatenate(
            [_tiled(p, count).reshape(len(p) // TILE, count, -1) for p in planes], 2
        )
    else:
        tiles = _tiled(values, values.shape[1] // TILE)
    if bias is not None:
        factors[1, : len(weight)] = bias[rows]
    return Packed(tiles, factors, None if order is None else order.astype(np.int32))


def _joined(fields: np.ndarray, bits: int) -> np.ndarray:
    """Neighbours share a byte, the first in its lowest bits."""
    return np.bitwise_or.reduce(
        [fields[:, at :: 8 // bits] << at * bits for at in range(8 // bits)]
    )


def _tiled(values: np.ndarray, across: int) -> np.ndarray:
    return np.ascontiguousarray(
        values.reshape(len(values) // TILE, TILE, across, -1).swapaxes(1, 2)
    )


@triton.jit
def _load_fields(plane: tl.tensor, lanes: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    width: tl.constexpr = _TILE * bits // 8
    data = tl.load((plane + lanes * width)[:, None] + tl.arange(0, width)[None, :])
    if bits == 4:
        fields = tl.join(data & 15, data >> 4)
    else:
        shifts = (tl.arange(0, 8 // bits) * bits).to(tl.uint8)
        fields = (data[:, :, None] >> shifts[None, None, :]) & ((1 << bits) - 1)
    return tl.reshape(fields, (lanes.shape[0], _TILE))


@triton.jit
def _levels(codes: tl.tensor, levels: tl.constexpr) -> tl.tensor:
    wide = codes.to(tl.uint16)
    # Moved to the ends of an fp16's fields, a small float is a power of two too small.
    if levels == "e2m1":
        halves = (wide & 8) << 12 | (wide & 7) << 9
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384
    elif levels == "e4m3":
        halves = (wide & 128) << 8 | (wide & 127) << 7
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif levels == "iq4":  # Each word holds four of the levels' magnitudes.
        low = tl.where(codes < 4, 0x4153687F, 0x0A162331)
        word = tl.where(codes < 8, low, tl.where(codes < 12, 0x26190D01, 0x71594535))
        magnitudes = (word >> ((codes.to(tl.int32) & 3) * 8) & 255).to(tl.float32)
        values = tl.where(codes < 8, -magnitudes, magnitudes)
    else:
        values = codes.to(tl.float32)
    return values


@triton.jit
def load_tiles(
    tiles: tl.tensor, indices: tl.tensor, lanes: tl.tensor, coding: tl.constexpr
) -> tl.tensor:
    """Row i of the result is row lanes[i] of tile indices[i]."""
    if coding is None:
        firsts = tiles + indices * (_TILE * _TILE) + lanes * _TILE
        values = tl.load(firsts[:, None] + tl.arange(0, _TILE)[None, :])
    else:
        bits: tl.constexpr = coding.bits
        groups: tl.constexpr = _TILE // coding.group
        code_bytes: tl.constexpr = _TILE * _TILE * bits // 8
        firsts = tiles + indices * (code_bytes + _TILE * groups * (4 if coding.zero is None else 2))
        codes = _load_fields(firsts, lanes, 4)
        if bits > 4:
            codes |= _load_fields(firsts + _TILE * _TILE // 2, lanes, bits - 4) << 4
        grouped = tl.reshape(_levels(codes, coding.levels), (lanes.shape[0], groups, coding.group))
        scales = (firsts + code_bytes).to(tl.pointer_type(tl.float16)) + lanes * groups
        scales = scales[:, None] + tl.arange(0, groups)[None, :]
        if coding.zero is None:
            grouped *= tl.load(scales).to(tl.float32)[:, :, None]
            grouped -= tl.load(scales + _TILE * groups).to(tl.float32)[:, :, None]
        else:
            grouped = (grouped - coding.zero) * tl.load(scales).to(tl.float32)[:, :, None]
        values = tl.reshape(grouped, (lanes.shape[0], _TILE))
    return values
