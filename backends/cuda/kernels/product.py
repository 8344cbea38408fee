"""Matrix products whose bits do not depend on the number of rows.

The weights are the left operand, so the rows change only the width of the tensor-core instruction.
The inputs are cut into parts that depend on the matrix alone, and the parts are added in order.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from fastdeploy_mtp.backend import Activation, Weight
from fastdeploy_mtp.backend.mxfp4 import Mxfp4
from fastdeploy_mtp.quantization.weights import quantize_int4, quantize_int8

from . import EXACT, Array
from .activation import gated

TILE = 64  # Weights are stored as contiguous squares of this many outputs and inputs.
_TILE = tl.constexpr(TILE)
# A 4-bit tile holds its codes, and then two fp16 scales for each output.
_INT4_TILE_BYTES = tl.constexpr(TILE * (TILE // 2 + 4))
_WIDEST = 2 * TILE
_ENOUGH_PROGRAMS, _MOST_PARTS, _LEAST_TILES_PER_PART = 256, 8, 4
WORKSPACE_SHAPE, ARRIVALS_SHAPE = (2 * _ENOUGH_PROGRAMS, TILE, TILE), (_ENOUGH_PROGRAMS,)


class Weights(NamedTuple):
    """In a stack, the tiles and factors have one more axis in front."""

    tiles: Array  # [output tiles, input tiles, ...] of bf16, int8, or uint8 for 4 bits
    factors: Array  # float32: each output's scale, then each output's bias
    outputs: int
    inputs: int
    activation: int | None  # the value of a gated matrix's Activation
    is_mxfp4: bool

    @classmethod
    def of(
        cls, tiles: Array, factors: Array, weight: Weight, gated: Activation | None
    ) -> "Weights":
        outputs, inputs = weight.shape
        activation = gated.value if gated else None
        return cls(
            tiles, factors, outputs >> bool(gated), inputs, activation, isinstance(weight, Mxfp4)
        )


def pack(
    weight: Weight, bits: int, is_gated: bool, bias: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The tiles and factors. A gate is put next to its up row, so that one program holds both."""
    order = np.arange(len(weight)).reshape(2, -1).T.ravel() if is_gated else slice(None)
    outputs, inputs = weight.shape
    height, width = outputs + -outputs % _WIDEST, inputs + -inputs % TILE

    def padded(values: np.ndarray) -> np.ndarray:
        return np.pad(
            values[order],
            ((0, height - outputs), (0, (width - inputs) * values.shape[1] // inputs)),
        )

    def tiled(values: np.ndarray) -> np.ndarray:
        shape = height // TILE, TILE, width // TILE, -1
        return np.ascontiguousarray(values.reshape(shape).swapaxes(1, 2))

    factors = np.zeros((2, height), np.float32)
    if isinstance(weight, Mxfp4) or bits == 4:
        pairs, scales = (
            (padded(weight.pairs), padded(weight.scales))
            if isinstance(weight, Mxfp4)
            else quantize_int4(padded(weight))
        )
        factors[0] = np.maximum(np.abs(scales).max(1), 1e-30)
        parts = tiled(pairs), tiled((scales / factors[0, :, None]).astype(np.float16))
        tiles = np.concatenate([p.view(np.uint8).reshape(*p.shape[:2], -1) for p in parts], 2)
    elif bits == 8:
        values, factors[0] = quantize_int8(padded(weight))
        tiles = tiled(values)
    else:
        tiles, factors[0] = tiled(padded(weight).astype(ml_dtypes.bfloat16)), 1
    if bias is not None:
        factors[1, : len(weight)] = bias[order]
    return tiles, factors


@triton.jit
def load_tiles(
    tiles: tl.tensor, indices: tl.tensor, lanes: tl.tensor, is_mxfp4: tl.constexpr
) -> tl.tensor:
    """Row i of the bf16 result is row lanes[i] of tile indices[i]."""
    if tiles.dtype.element_ty == tl.uint8:
        size: tl.constexpr = lanes.shape[0]
        firsts = tiles + indices * _INT4_TILE_BYTES
        pairs = tl.load(
            (firsts + lanes * (_TILE // 2))[:, None] + tl.arange(0, _TILE // 2)[None, :]
        )
        scales = (firsts + _TILE * _TILE // 2).to(tl.pointer_type(tl.float16)) + lanes * 2
        scales = tl.load(scales[:, None] + tl.arange(0, 2)[None, :]).to(tl.float32)
        codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), (size, 2, _TILE // 2))
        if is_mxfp4:  # Moved to the ends of an fp16's fields, a code is 2^14 times too small.
            halves = (codes.to(tl.uint16) & 8) << 12 | (codes.to(tl.uint16) & 7) << 9
            levels = halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384
        else:
            levels = codes.to(tl.float32) - 8
        values = tl.reshape(levels * scales[:, :, None], (size, _TILE))
    else:
        firsts = tiles + indices * (_TILE * _TILE) + lanes * _TILE
        values = tl.load(firsts[:, None] + tl.arange(0, _TILE)[None, :])
    return values.to(tl.bfloat16)


@triton.jit
def _offsets(outputs: tl.tensor, inputs: tl.tensor, input_tiles: tl.tensor) -> tl.tensor:
    tile = (outputs // _TILE).to(tl.int64) * input_tiles + inputs // _TILE
    return tile * (_TILE * _TILE) + outputs % _TILE * _TILE + inputs % _TILE


@triton.jit
def _part(
    tiles: tl.tensor,
    outputs: tl.tensor,
    x: tl.tensor,
    part: tl.tensor,
    part_tiles: tl.tensor,
    input_tiles: tl.tensor,
    is_mxfp4: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((outputs.shape[0], x.shape[1]), tl.float32)
    first_tiles = (outputs // _TILE).to(tl.int64) * input_tiles
    for tile in range(part * part_tiles, tl.minimum((part + 1) * part_tiles, input_tiles)):
        left = load_tiles(tiles, first_tiles + tile, outputs % _TILE, is_mxfp4)
        total = tl.dot(left, tl.load(x + tile * _TILE), total)
    return total


@triton.jit
def activate(total: tl.tensor, factors: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Turns a panel's [outputs, rows] sums into [rows, outputs] results and their columns."""
    size: tl.constexpr = total.shape[0]
    outputs = tl.program_id(1) * size + tl.arange(0, size)
    result = tl.trans(total) * tl.load(factors + outputs)[None, :]
    result += tl.load(factors + tl.num_programs(1) * size + outputs)[None, :]
    if activation is not None:
        gate, up = tl.split(tl.reshape(result, (total.shape[1], size // 2, 2)))
        result = gated(gate, up, activation)
        outputs = tl.program_id(1) * (size // 2) + tl.arange(0, size // 2)
    return result, outputs


@triton.jit(do_not_specialize=["input_tiles", "parts", "accumulate"])
def _multiply(
    count: tl.tensor,
    x: tl.tensor,
    tiles: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    arrivals: tl.tensor,
    out_width: tl.tensor,
    input_tiles: tl.tensor,
    parts: tl.tensor,
    accumulate: tl.tensor,
    activation: tl.constexpr,
    is_mxfp4: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
) -> None:
    num_rows = tl.load(count)
    if tl.program_id(0) * tile_rows >= num_rows:
        return
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    panel = tl.program_id(1)
    outputs, inputs = panel * tile_outputs + tl.arange(0, tile_outputs), tl.arange(0, _TILE)
    x += tl.minimum(rows, num_rows - 1)[None, :] * input_tiles * _TILE + inputs[:, None]
    part_tiles = tl.cdiv(input_tiles, parts)

    if tile_outputs > _TILE:
        total = tl.zeros((tile_outputs, tile_rows), tl.float32)
        for part in range(parts):
            total += _part(tiles, outputs, x, part, part_tiles, input_tiles, is_mxfp4)
    else:
        # Few rows leave processors idle, so each part has a program, and the last to end adds up.
        total = _part(tiles, outputs, x, tl.program_id(2), part_tiles, input_tiles, is_mxfp4)
        if parts > 1:
            size: tl.constexpr = _TILE * tile_rows
            shared = workspace + panel * parts * size
            shared += inputs[:, None] * tile_rows + tl.arange(0, tile_rows)[None, :]
            tl.store(shared + tl.program_id(2) * size, total)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + panel, 1) < parts - 1:
                return
            tl.store(arrivals + panel, 0)
            total = tl.zeros((tile_outputs, tile_rows), tl.float32)
            for part in range(parts):
                total += tl.load(shared + part * size, cache_modifier=".cg")

    result, columns = activate(total, factors, activation)
    out += rows[:, None].to(tl.int64) * out_width + columns[None, :]
    inside = (rows < num_rows)[:, None] & (columns < out_width)[None, :]
    if accumulate != 0:
        result += tl.load(out, inside)
    tl.store(out, result, inside)


def multiply(
    rows: int,
    count: Array,
    x: Array,
    weights: Weights,
    out: Array,
    workspace: Array,
    arrivals: Array,
    accumulate: bool,
) -> None:
    """`x` is bf16, padded with zeros to whole tiles. `arrivals` starts and ends as zeros."""
    output_tiles, input_tiles = weights.tiles.shape[:2]
    wanted_parts = min(_MOST_PARTS, triton.cdiv(_ENOUGH_PROGRAMS, output_tiles))
    parts = max(1, min(wanted_parts, input_tiles // _LEAST_TILES_PER_PART))
    if rows <= TILE:
        grid = 1, output_tiles, parts
        shape = {"tile_rows": 16 if rows <= 16 else TILE, "tile_outputs": TILE, "num_stages": 5}
    else:
        grid = triton.cdiv(rows, _WIDEST), output_tiles // 2, 1
        shape = {"tile_rows": _WIDEST, "tile_outputs": _WIDEST, "num_warps": 8, "num_stages": 3}
    buffers = count, x, weights.tiles, weights.factors, out, workspace, arrivals
    sizes = weights.outputs, input_tiles, parts, int(accumulate)
    _multiply[grid](*buffers, *sizes, weights.activation, weights.is_mxfp4, **shape, **EXACT)


@triton.jit
def _embed(
    count: tl.tensor,
    tiles: tl.tensor,
    scales: tl.tensor,
    token_ids: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    token, inputs = tl.load(token_ids + row), tl.arange(0, block)
    values = tl.load(tiles + _offsets(token, inputs, (width + _TILE - 1) // _TILE), inputs < width)
    values = values.to(tl.float32) * tl.load(scales + token)
    tl.store(out + row * width + inputs, values, inputs < width)


def embed(rows: int, count: Array, table: Weights, token_ids: Array, out: Array) -> None:
    width = out.shape[1]
    buffers = count, table.tiles, table.factors, token_ids, out
    _embed[(rows,)](*buffers, width, triton.next_power_of_2(width), **EXACT)
