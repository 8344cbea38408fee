"""Matrix products whose bits do not depend on the number of rows.

The weights are the left operand, so the rows change only the width of the tensor-core instruction.
The inputs are cut into parts that depend on the matrix alone, and the parts are added in order.
"""

import triton
import triton.language as tl

from . import EXACT, Array
from .activation import gated
from .weights import TILE, WIDEST, Weights, load_tiles

_TILE = tl.constexpr(TILE)
_ENOUGH_PROGRAMS, _MOST_PARTS, _LEAST_TILES_PER_PART = 256, 8, 4
_MOST_SPLIT_ROWS = 256
_MOST_PANELS = _ENOUGH_PROGRAMS * _MOST_SPLIT_ROWS // TILE
WORKSPACE_SHAPE, ARRIVALS_SHAPE = (2 * _MOST_PANELS, TILE, TILE), (_MOST_PANELS,)


@triton.jit
def _part(
    tiles: tl.tensor,
    outputs: tl.tensor,
    x: tl.tensor,
    part: tl.tensor,
    part_tiles: tl.tensor,
    input_tiles: tl.tensor,
    coding: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((outputs.shape[0], x.shape[1]), tl.float32)
    first_tiles = (outputs // _TILE).to(tl.int64) * input_tiles
    for tile in range(part * part_tiles, tl.minimum((part + 1) * part_tiles, input_tiles)):
        left = load_tiles(tiles, first_tiles + tile, outputs % _TILE, coding)
        total = tl.dot(left.to(tl.bfloat16), tl.load(x + tile * _TILE), total)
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
    first_column: tl.tensor,
    num_outputs: tl.tensor,
    input_tiles: tl.tensor,
    parts: tl.tensor,
    accumulate: tl.tensor,
    activation: tl.constexpr,
    coding: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    is_split: tl.constexpr,
) -> None:
    num_rows = tl.load(count)
    if tl.program_id(0) * tile_rows >= num_rows:
        return
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    panel = tl.program_id(1)
    outputs, inputs = panel * tile_outputs + tl.arange(0, tile_outputs), tl.arange(0, _TILE)
    x += (
        tl.minimum(rows, num_rows - 1)[None, :].to(tl.int64) * input_tiles * _TILE + inputs[:, None]
    )
    part_tiles = tl.cdiv(input_tiles, parts)

    if not is_split:
        total = tl.zeros((tile_outputs, tile_rows), tl.float32)
        for part in range(parts):
            total += _part(tiles, outputs, x, part, part_tiles, input_tiles, coding)
    else:
        # Few rows leave processors idle, so each part has a program, and the last to end adds up.
        total = _part(tiles, outputs, x, tl.program_id(2), part_tiles, input_tiles, coding)
        if parts > 1:
            size: tl.constexpr = _TILE * tile_rows
            place = tl.program_id(0) * tl.num_programs(1) + panel
            shared = workspace + place * parts * size
            shared += inputs[:, None] * tile_rows + tl.arange(0, tile_rows)[None, :]
            tl.store(shared + tl.program_id(2) * size, total)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + place, 1) < parts - 1:
                return
            tl.store(arrivals + place, 0)
            total = tl.zeros((tile_outputs, tile_rows), tl.float32)
            for part in range(parts):
                total += tl.load(shared + part * size, cache_modifier=".cg")

    result, columns = activate(total, factors, activation)
    out += rows[:, None].to(tl.int64) * out_width + first_column + columns[None, :]
    inside = (rows < num_rows)[:, None] & (columns < num_outputs)[None, :]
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
    first_column: int,
    has_one_tile: bool,
) -> None:
    """`x` is bf16, padded with zeros to whole tiles. `arrivals` starts and ends as zeros."""
    output_tiles, input_tiles = weights.tiles.shape[:2]
    wanted_parts = min(_MOST_PARTS, triton.cdiv(_ENOUGH_PROGRAMS, output_tiles))
    parts = max(1, min(wanted_parts, input_tiles // _LEAST_TILES_PER_PART))
    is_split = rows <= (_MOST_SPLIT_ROWS if parts > 1 else TILE)
    if is_split or has_one_tile:
        grid = triton.cdiv(rows, TILE), output_tiles, parts if is_split else 1
        tile_rows = TILE if rows > 16 or has_one_tile else 16
        shape = {"tile_rows": tile_rows, "tile_outputs": TILE, "num_stages": 5}
    else:
        grid = triton.cdiv(rows, WIDEST), output_tiles // 2, 1
        shape = {"tile_rows": WIDEST, "tile_outputs": WIDEST, "num_warps": 8, "num_stages": 3}
    buffers = count, x, weights.tiles, weights.factors, out, workspace, arrivals
    sizes = out.shape[1], first_column, weights.outputs, input_tiles, parts, int(accumulate)
    kind = weights.activation, weights.coding
    _multiply[grid](*buffers, *sizes, *kind, is_split=is_split, **shape, **EXACT)


@triton.jit
def _embed(
    count: tl.tensor,
    tiles: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    token_ids: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    coding: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(count):
        return
    token = tl.load(token_ids + row + tl.arange(0, 1))
    index = (token // _TILE).to(tl.int64) * tl.num_programs(1) + tile
    values = load_tiles(tiles, index, token % _TILE, coding).to(tl.float32)
    inputs = tile * _TILE + tl.arange(0, _TILE)[None, :]
    if order is not None:
        inputs = tl.load(order + inputs)
    values *= tl.load(scales + token)[:, None]
    tl.store(out + row * width + inputs, values, (inputs >= 0) & (inputs < width))


def embed(rows: int, count: Array, table: Weights, token_ids: Array, out: Array) -> None:
    buffers = count, table.tiles, table.factors, table.order, token_ids, out
    _embed[rows, table.tiles.shape[1]](*buffers, out.shape[1], table.coding, num_warps=1, **EXACT)
