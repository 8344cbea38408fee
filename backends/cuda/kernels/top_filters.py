"""Finds the least weight that top_k and top_p keep, by bisection and without sorting.

Each chunk first sets aside its heaviest tokens. Nearly always the answer lies among those, and only
otherwise does one program search the whole row.
"""

import triton
import triton.language as tl

from . import EXACT, Array
from .scores import load_logits, own_filters, own_row, own_scale, padded, weights_of

CANDIDATES = 128  # of a chunk
_CANDIDATES = tl.constexpr(CANDIDATES)
_ONE_AS_BITS = tl.constexpr(0x3F800000)


@triton.jit
def _set_aside(
    logits: tl.tensor,
    token_of_column: tl.tensor,
    floats: tl.tensor,
    ints: tl.tensor,
    masks: tl.tensor,
    peaks: tl.tensor,
    candidates: tl.tensor,
    summaries: tl.tensor,
    size: tl.tensor,
    chunks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A chunk's summary is its whole weight, and the heaviest that it did not set aside."""
    scale = own_scale(floats, peaks, chunks)
    top_k, top_p = own_filters(floats, ints, size)
    if (scale[0] == 0) | (top_k <= 0) & (top_p >= 1):
        return
    row, columns = own_row(logits, size, ints, masks, 0), tl.arange(0, block)
    values, _ = load_logits(row, token_of_column, tl.program_id(1) * block + columns)
    weights = weights_of(values, scale)
    bits = weights.to(tl.int32, bitcast=True)
    low, bar = tl.full((), 1, tl.int32), tl.max(bits) + 1
    while low < bar:
        middle = low + (bar - low) // 2
        count = tl.sum((bits >= middle).to(tl.int32))
        low = tl.where(count > _CANDIDATES // 2, middle + (count > _CANDIDATES).to(tl.int32), low)
        bar = tl.where(count > _CANDIDATES, bar, middle)
    is_kept, chunk = (bits >= bar).to(tl.int32), tl.program_id(0) * chunks + tl.program_id(1)
    candidates += chunk * _CANDIDATES
    tl.store(candidates + tl.cumsum(is_kept, 0) - 1, values, is_kept > 0)
    places = tl.arange(0, _CANDIDATES)
    tl.store(candidates + places, float("-inf"), places >= tl.sum(is_kept))
    tl.store(summaries + 2 * chunk, tl.sum(weights))
    tl.store(summaries + 2 * chunk + 1, tl.max(tl.where(is_kept > 0, 0.0, weights)))


@triton.jit
def _weigh(
    row: tl.tuple,
    token_of_column: tl.tensor,
    scale: tl.tuple,
    bar: tl.tensor,
    counts: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The number or the sum of the weights from `bar` up, and the nearest weight on each side."""
    totals = tl.zeros((block,), tl.float32)
    above, below = tl.full((block,), _ONE_AS_BITS, tl.int32), tl.zeros((block,), tl.int32)
    for first in range(0, row[1], block):
        values, _ = load_logits(row, token_of_column, first + tl.arange(0, block))
        weights = weights_of(values, scale)
        bits = weights.to(tl.int32, bitcast=True)
        totals += tl.where(bits >= bar, 1.0 if counts else weights, 0.0)
        above = tl.where(bits >= bar, tl.minimum(above, bits), above)
        below = tl.where(bits >= bar, below, tl.maximum(below, bits))
    return tl.sum(totals), tl.min(above), tl.max(below)


@triton.jit
def _raise_bar(
    row: tl.tuple,
    token_of_column: tl.tensor,
    scale: tl.tuple,
    low: tl.tensor,
    goal: tl.tensor,
    counts: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The greatest weight at which _weigh reaches the goal. Each bisection lands on a weight."""
    high = tl.full((), _ONE_AS_BITS, tl.int32)
    while low < high:
        middle = low + (high - low + 1) // 2
        total, above, below = _weigh(row, token_of_column, scale, middle, counts, block)
        low, high = tl.where(total >= goal, above, low), tl.where(total >= goal, high, below)
    return low


@triton.jit
def _search(
    row: tl.tuple,
    token_of_column: tl.tensor,
    scale: tl.tuple,
    filters: tl.tuple,
    mass: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """The least weight that is kept, and the least that had a say in that."""
    bar = tl.full((), 1, tl.int32)
    if filters[0] > 0:
        bar = _raise_bar(row, token_of_column, scale, bar, filters[0], True, block)
        mass = _weigh(row, token_of_column, scale, bar, False, block)[0]
    lowest = bar
    if filters[1] < 1:
        bar = _raise_bar(row, token_of_column, scale, bar, filters[1] * mass, False, block)
    return bar, tl.where(filters[0] > 0, lowest, bar)


@triton.jit
def _find_floor(
    logits: tl.tensor,
    token_of_column: tl.tensor,
    floats: tl.tensor,
    ints: tl.tensor,
    masks: tl.tensor,
    peaks: tl.tensor,
    candidates: tl.tensor,
    summaries: tl.tensor,
    floors: tl.tensor,
    size: tl.tensor,
    chunks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    scale, filters = own_scale(floats, peaks, chunks), own_filters(floats, ints, size)
    if (scale[0] == 0) | (filters[0] <= 0) & (filters[1] >= 1):
        return
    index, lanes = tl.program_id(0), tl.arange(0, padded(chunks))
    summaries += 2 * (index * chunks + lanes)
    mass = tl.sum(tl.load(summaries, lanes < chunks, 0.0))
    left_out = tl.max(tl.load(summaries + 1, lanes < chunks, 0.0)).to(tl.int32, bitcast=True)
    num_candidates = size * 0 + chunks * _CANDIDATES
    short_row = candidates + index * num_candidates, num_candidates, masks, size * 0
    bar, lowest = _search(short_row, None, scale, filters, mass, block)
    if lowest <= left_out:
        row = own_row(logits, size, ints, masks, 0)
        bar, lowest = _search(row, token_of_column, scale, filters, mass, block)
    tl.store(floors + index, bar.to(tl.float32, bitcast=True))


def find_floors(
    grid: tuple[int, int],
    inputs: tuple[Array | None, ...],
    space: tuple[Array, Array, Array],
    size: int,
    block: int,
) -> None:
    """`space` holds the candidates, the chunks' summaries and each row's floor."""
    _set_aside[grid](*inputs, *space[:2], size, grid[1], block, num_warps=8, **EXACT)
    _find_floor[grid[:1]](*inputs, *space, size, grid[1], block, num_warps=16, **EXACT)
