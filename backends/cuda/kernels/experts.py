"""Choosing each row's experts, and multiplying each expert by the rows that chose it."""

import triton
import triton.language as tl

from fastdeploy_mtp.backend import Routing

from . import EXACT, Array
from .product import activate
from .weights import TILE, Weights, load_tiles

_TILE = tl.constexpr(TILE)
_SCANNED_PAIRS, _ADDED_COLUMNS = 1024, 1024
_MOST_SHARERS = 8  # the programs that take turns at one expert's rows


@triton.jit
def _route(
    count: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    experts: tl.constexpr,
    per_row: tl.constexpr,
    groups: tl.constexpr,
    chosen_groups: tl.constexpr,
    sigmoid: tl.constexpr,
    normalize: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, block)
    if row >= tl.load(count):
        return
    exists, lowest = lanes < experts, float("-inf")
    scores = tl.load(logits + row * experts + lanes, exists, lowest)
    scores = tl.where(scores == scores, scores, 0.0)  # NaN must not decide what is read.
    if sigmoid:
        scores = 1 / (1 + tl.exp(-scores))
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = scores + tl.load(bias + lanes, exists, lowest)

    if chosen_groups < groups:
        group_of, group_ranks = lanes // (experts // groups), tl.full((block,), lowest, tl.float32)
        for group in range(groups):
            own = tl.where(group_of == group, ranks, lowest)
            second = tl.max(tl.where(lanes == tl.argmax(own, 0), lowest, own))
            group_ranks = tl.where(lanes == group, tl.max(own) + second, group_ranks)
        competes = lanes < 0
        for _ in range(chosen_groups):
            best = tl.argmax(group_ranks, 0)
            competes |= group_of == best
            group_ranks = tl.where(lanes == best, lowest, group_ranks)
        ranks = tl.where(competes, ranks, lowest)

    taken = tl.zeros((block,), tl.float32)
    for place in range(per_row):
        expert = tl.minimum(tl.argmax(ranks, 0), experts - 1)  # NaN could point at the padding.
        tl.store(chosen + row * per_row + place, expert)
        taken = tl.where(lanes == place, tl.sum(tl.where(lanes == expert, scores, 0.0)), taken)
        ranks = tl.where(lanes == expert, lowest, ranks)
    if normalize:
        taken /= tl.maximum(tl.sum(taken), 1e-20)
    tl.store(weights + row * per_row + lanes, taken * scale, lanes < per_row)


def route(
    rows: int,
    count: Array,
    logits: Array,
    bias: Array,
    routing: Routing,
    chosen: Array,
    weights: Array,
) -> None:
    sizes = logits.shape[1], chosen.shape[1], routing.groups, routing.chosen_groups
    rule = routing.sigmoid, routing.normalize, triton.next_power_of_2(logits.shape[1])
    buffers = count, logits, bias, chosen, weights
    _route[(rows,)](*buffers, float(routing.scale), *sizes, *rule, num_warps=1, **EXACT)


@triton.jit
def _list_members(
    count: tl.tensor,
    chosen: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    capacity: tl.tensor,
    per_row: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A pair is one choice of one row. Each matrix gets a list of its pairs."""
    matrix, num_pairs, size = tl.program_id(0), tl.load(count) * per_row, 0
    for first in range(0, num_pairs, block):
        pairs = first + tl.arange(0, block)
        is_own = (tl.load(chosen + pairs, pairs < num_pairs, -1) == matrix).to(tl.int32)
        places = size + tl.cumsum(is_own, 0) - 1
        tl.store(members + matrix * capacity + places, pairs, (is_own > 0) & (places < capacity))
        size += tl.sum(is_own)
    tl.store(sizes + matrix, tl.minimum(size, capacity))


@triton.jit(do_not_specialize=["by_pair"])
def _multiply_grouped(
    count: tl.tensor,
    x: tl.tensor,
    tiles: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    chosen: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    out: tl.tensor,
    capacity: tl.tensor,
    by_pair: tl.tensor,
    input_tiles: tl.constexpr,
    width: tl.constexpr,
    out_width: tl.constexpr,
    per_row: tl.constexpr,
    pairs_per_input: tl.constexpr,
    activation: tl.constexpr,
    coding: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    matrix, panel, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, _TILE)
    # With fewer pairs than matrices, the grid is over pairs, and a matrix's first does its work.
    if by_pair != 0:
        if matrix >= tl.load(count) * per_row:
            return
        matrix = tl.load(chosen + matrix)
        if tl.load(members + matrix * capacity) != tl.program_id(0):
            return
    first_tile = (matrix * tl.num_programs(1) + panel).to(tl.int64) * input_tiles
    factors += matrix * 2 * tl.num_programs(1) * _TILE
    size = tl.load(sizes + matrix)
    for first in range(tl.program_id(2) * tile_rows, size, tl.num_programs(2) * tile_rows):
        places = first + tl.arange(0, tile_rows)
        pairs = tl.load(members + matrix * capacity + tl.minimum(places, size - 1)).to(tl.int64)
        rows = x + (pairs // pairs_per_input)[None, :] * width
        total = tl.zeros((_TILE, tile_rows), tl.float32)
        for tile in range(input_tiles):
            left = load_tiles(tiles, first_tile + tile, lanes, coding)
            inputs = lanes[:, None] + tile * _TILE
            if order is not None:
                inputs = tl.load(order + matrix * input_tiles * _TILE + inputs)
            right = tl.load(rows + inputs, (inputs >= 0) & (inputs < width), 0.0)
            total = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), total)
        result, outputs = activate(total, factors, activation)
        inside = (places < size)[:, None] & (outputs < out_width)[None, :]
        tl.store(out + pairs[:, None] * out_width + outputs[None, :], result, inside)


def multiply(
    rows: int,
    count: Array,
    x: Array,
    stack: Weights,
    chosen: Array,
    members: Array,
    sizes: Array,
    out: Array,
    has_one_tile: bool,
) -> None:
    """`members` has a row for each matrix, as long as the most rows, and `sizes` a number."""
    (matrices, capacity), per_row = members.shape, chosen.shape[1]
    _list_members[(matrices,)](count, chosen, members, sizes, capacity, per_row, _SCANNED_PAIRS)
    pairs, pairs_per_input = rows * per_row, per_row if x.shape[1] == stack.inputs else 1
    buffers = count, x, stack.tiles, stack.factors, stack.order, chosen, members, sizes, out
    shape = (
        stack.tiles.shape[2],
        stack.inputs,
        stack.outputs,
        per_row,
        pairs_per_input,
        stack.activation,
        stack.coding,
    )
    tile_rows = TILE if pairs > 16 * matrices or has_one_tile else 16
    sharers = min(triton.cdiv(rows, tile_rows), _MOST_SHARERS)
    _multiply_grouped[(min(pairs, matrices), stack.tiles.shape[1], sharers)](
        *buffers, capacity, int(pairs < matrices), *shape, tile_rows, num_stages=4, **EXACT
    )


@triton.jit
def _add_weighted(
    count: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    per_row: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    total = tl.load(out + row * width + columns, columns < width)
    for place in tl.static_range(per_row):
        pair = row * per_row + place
        total += tl.load(parts + pair * width + columns, columns < width) * tl.load(weights + pair)
    tl.store(out + row * width + columns, total, columns < width)


def add_weighted(rows: int, count: Array, parts: Array, weights: Array, out: Array) -> None:
    sizes = out.shape[1], weights.shape[1], _ADDED_COLUMNS
    grid = rows, triton.cdiv(out.shape[1], _ADDED_COLUMNS)
    _add_weighted[grid](count, parts, weights, out, *sizes, **EXACT)
