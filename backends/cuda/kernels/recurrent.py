"""Gated DeltaNet. Prompt tokens, decoded tokens and drafts all go through one loop, a token a time.

The grids are over rows, since only the device knows where the sequences begin. A program whose
row has nothing to do returns at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastdeploy_mtp.backend import StateShape

from . import EXACT, Array
from .activation import times_sigmoid

_CHANNELS, _STRIP = 1024, 32


class States(NamedTuple):
    inputs: Array  # [states, taps - 1, channels]
    matrices: Array  # [states, value heads, key_dim, value_dim]
    shape: StateShape


@triton.jit
def _load_if(
    is_wanted: tl.tensor, row: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.load(row, columns < tl.where(is_wanted, width, 0), 0.0)


@triton.jit
def _convolve(
    count: tl.tensor,
    parents: tl.tensor,
    sources: tl.tensor,
    states: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    kept: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    inside, source, state = columns < width, tl.load(sources + row), tl.load(states + row)
    stored = inputs + (source + 1).to(tl.int64) * kept * width + columns
    total = tl.zeros((block,), tl.float32)
    node, behind = row, row * 0  # Past the sequence's first row, `behind` counts stored inputs.
    for distance in tl.static_range(kept + 1):
        values = _load_if(behind == 0, x + node.to(tl.int64) * width + columns, columns, width)
        values += _load_if((behind > 0) & (source >= 0), stored - behind * width, columns, width)
        total += values * tl.load(weights + (kept - distance) * width + columns, inside, 0.0)
        parent = tl.load(parents + node)
        has_previous = tl.load(states + node - 1, node > 0, -1) == state
        node = tl.where(parent >= 0, parent, tl.where(has_previous, node - 1, node))
        behind += tl.where(has_previous, 0, 1)
    tl.store(out + row.to(tl.int64) * width + columns, times_sigmoid(total, total), inside)


@triton.jit
def _keep_inputs(
    count: tl.tensor,
    parents: tl.tensor,
    sources: tl.tensor,
    states: tl.tensor,
    x: tl.tensor,
    inputs: tl.tensor,
    width: tl.constexpr,
    kept: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    num_rows = tl.load(count)
    if row >= num_rows:
        return
    inside, source, state = columns < width, tl.load(sources + row), tl.load(states + row)
    goes_on = tl.load(states + row + 1, row + 1 < num_rows, -1) == state
    if (tl.load(parents + row) >= 0) | (tl.load(parents + row + 1, goes_on, 0) < 0):
        return
    fresh = row * 0
    for distance in tl.static_range(kept):
        fresh += tl.where(tl.load(states + row - distance, row >= distance, -1) == state, 1, 0)
    old = inputs + (source.to(tl.int64) * kept + fresh) * width + columns
    new = inputs + state.to(tl.int64) * kept * width + columns
    for place in tl.static_range(kept):
        fresh_row = x + (row + 1 + place - kept).to(tl.int64) * width + columns
        values = _load_if(fresh + place >= kept, fresh_row, columns, width)
        values += _load_if(
            (fresh + place < kept) & (source >= 0), old + place * width, columns, width
        )
        tl.debug_barrier()  # A state may be its own source.
        tl.store(new + place * width, values, inside)


def causal_conv(
    rows: int,
    layout: tuple[Array, ...],
    x: Array,
    weights: Array,
    cache: States,
    out: Array,
) -> None:
    """`layout` holds the fields of StateRows."""
    _, kept, width = cache.inputs.shape
    grid, sizes = (rows, triton.cdiv(width, _CHANNELS)), (width, kept, _CHANNELS)
    _convolve[grid](*layout, x, weights, cache.inputs, out, *sizes, **EXACT)
    _keep_inputs[grid](*layout, x, cache.inputs, *sizes, **EXACT)


@triton.jit
def _delta_rule(
    count: tl.tensor,
    parents: tl.tensor,
    sources: tl.tensor,
    states: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    block_keys: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    first, head, num_rows = tl.program_id(0), tl.program_id(1), tl.load(count)
    if first >= num_rows:
        return
    source, own = tl.load(sources + first), tl.load(states + first)
    if tl.load(states + first - 1, first > 0, -1) == own:
        return
    end, last_real = first, first
    while tl.load(states + end, end < num_rows, -1) == own:
        last_real = tl.where(tl.load(parents + end) < 0, end, last_real)
        end += 1

    channels, columns = tl.arange(0, block_keys), tl.program_id(2) * strip + tl.arange(0, strip)
    inside = (channels < key_dim)[:, None] & (columns < value_dim)[None, :]
    matrices += (head * key_dim + channels[:, None]) * value_dim + columns[None, :]
    size: tl.constexpr = heads * key_dim * value_dim
    key_size: tl.constexpr = key_heads * key_dim
    stored = matrices + own.to(tl.int64) * size
    state = tl.zeros((block_keys, strip), tl.float32)
    if source >= 0:
        state = tl.load(matrices + source.to(tl.int64) * size, inside, 0.0)
    rate, bias = tl.load(rates + head), tl.load(rates + heads + head)
    queries, columns_in_row = head // (heads // key_heads) * key_dim, head * value_dim + columns
    for row in range(first, end):
        parent, steps = tl.load(parents + row), first * 0 + 1
        if (parent >= 0) & (parent != row - 1):  # A new branch walks down from the root.
            state = tl.load(stored, inside, 0.0)
            while parent > last_real:
                parent = tl.load(parents + parent)
                steps += 1
        for step in range(steps):
            node = first * 0 + row
            for _ in range(steps - 1 - step):
                node = tl.load(parents + node)
            x = qkv + node.to(tl.int64) * (2 * key_size + heads * value_dim)
            query = tl.load(x + queries + channels, channels < key_dim, 0.0)[:, None]
            key = tl.load(x + key_size + queries + channels, channels < key_dim, 0.0)[:, None]
            value = tl.load(x + 2 * key_size + columns_in_row, columns < value_dim, 0.0)
            a = tl.load(gates + (2 * node + 1) * heads + head) + bias
            state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
            b = tl.load(gates + 2 * node * heads + head)
            state += key * times_sigmoid(value - tl.sum(state * key, 0), b)[None, :]
            result = tl.sum(state * query, 0)
            tl.store(
                out + node.to(tl.int64) * heads * value_dim + columns_in_row,
                result,
                columns < value_dim,
            )
        if row == last_real:
            tl.store(stored, state, inside)
            tl.debug_barrier()


def gated_delta_rule(
    rows: int,
    layout: tuple[Array, ...],
    qkv: Array,
    gates: Array,
    rates: Array,
    cache: States,
    out: Array,
) -> None:
    shape = cache.shape
    grid = rows, shape.value_heads, triton.cdiv(shape.value_dim, _STRIP)
    sizes = shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim
    blocks = triton.next_power_of_2(shape.key_dim), _STRIP
    _delta_rule[grid](*layout, qkv, gates, rates, cache.matrices, out, *sizes, *blocks, **EXACT)
