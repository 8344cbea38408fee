"""The light kernels: norms, gathering, RoPE and moving KV slots."""

import math

import triton
import triton.language as tl

from . import EXACT, Array

_HALF_BOUND = tl.constexpr(65504.0)
_HEAD_VALUES = 2048
_MOVES, _MOVED_VALUES = 16, 256


@triton.jit
def _copy_rows(
    count: tl.tensor,
    x: tl.tensor,
    indices: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    out_width: tl.tensor,
    first_column: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    source, columns = row, tl.arange(0, block)
    if indices is not None:
        source = tl.load(indices + row).to(tl.int64)
    values = tl.load(x + source * width + columns, columns < width, 0.0)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
        values *= tl.load(gain + columns, columns < width, 0.0)
    out += row * out_width + first_column + columns
    tl.store(out, values.to(out.dtype.element_ty), columns < width)


def copy_rows(
    rows: int,
    count: Array,
    x: Array,
    out: Array,
    gain: Array | None = None,
    epsilon: float = 0.0,
    indices: Array | None = None,
    first_column: int = 0,
) -> None:
    """Gathers if there are indices, normalises if there is a gain, and casts to `out`'s type."""
    width = x.shape[1]
    block = triton.next_power_of_2(width)
    sizes = out.shape[1], first_column, width, block
    warps = min(16, max(1, block // 512))
    _copy_rows[(rows,)](count, x, indices, gain, out, epsilon, *sizes, num_warps=warps, **EXACT)


@triton.jit
def _gather_columns(
    count: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    x_width: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    sources = tl.load(order + columns, columns < width, -1)
    values = tl.load(x + row * x_width + sources, sources >= 0, 0.0)
    tl.store(out + row * width + columns, values, columns < width)


def gather_columns(rows: int, count: Array, x: Array, order: Array, out: Array) -> None:
    """A column whose order is -1 gets 0."""
    grid = rows, triton.cdiv(out.shape[1], _HEAD_VALUES)
    _gather_columns[grid](count, x, order, out, x.shape[1], out.shape[1], _HEAD_VALUES)


@triton.jit
def _scatter_rows(
    count: tl.tensor,
    x: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    place = tl.load(indices + row).to(tl.int64)
    inside = columns < tl.where(place >= 0, width, 0)
    tl.store(out + place * width + columns, tl.load(x + row * width + columns, inside), inside)


def scatter_rows(rows: int, count: Array, x: Array, indices: Array, out: Array) -> None:
    grid = rows, triton.cdiv(x.shape[1], _HEAD_VALUES)
    _scatter_rows[grid](count, x, indices, out, x.shape[1], _HEAD_VALUES)


@triton.jit
def _saturated_half(x: tl.tensor) -> tl.tensor:
    """NaN becomes the lower bound, so that a cache holds only finite values."""
    return tl.minimum(tl.where(x > -_HALF_BOUND, x, -_HALF_BOUND), _HALF_BOUND).to(tl.float16)


@triton.jit
def _rope(
    count: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    heads: tl.constexpr,
    turned_heads: tl.constexpr,
    stored_heads: tl.constexpr,
    dim: tl.constexpr,
    half: tl.constexpr,
    block_heads: tl.constexpr,
    block_dim: tl.constexpr,
) -> None:
    end = tl.load(count) * heads
    if tl.program_id(0) * block_heads >= end:
        return
    lanes = tl.program_id(0) * block_heads + tl.arange(0, block_heads)[:, None]
    row, head, channel = lanes // heads, lanes % heads, tl.arange(0, block_dim)[None, :]
    inside = (lanes < end) & (channel < dim)
    turns = inside & (head < turned_heads) & (channel < 2 * half)
    x += lanes.to(tl.int64) * dim
    table += tl.load(positions + row, lanes < end, 0) * 2 * half + channel % half
    values = tl.load(x + channel, inside)
    partners = tl.load(x + (channel + half) % (2 * half), turns)
    partners = tl.where(channel < half, -partners, partners)
    turned = values * tl.load(table, turns) + partners * tl.load(table + half, turns)
    values = tl.where(turns, turned, values)
    tl.debug_barrier()  # A partner must be read before it is replaced.
    tl.store(x + channel, values, turns)
    if cache is not None:
        slot = tl.load(slots + row, lanes < end, 0).to(tl.int64)
        cache += ((slot + 1) * stored_heads + head - heads) * dim + channel
        tl.store(cache, _saturated_half(values), inside & (head >= heads - stored_heads))


def rope(
    rows: int,
    count: Array,
    x: Array,
    table: Array,
    positions: Array,
    dim: int,
    slots: Array | None = None,
    cache: Array | None = None,
) -> None:
    """Rotates in place all heads but a cache's V, and stores the cache's if it is 16-bit."""
    parts, kv_heads = cache.shape[1:3] if cache else (0, 0)
    heads, block_dim = x.shape[1] // dim, triton.next_power_of_2(dim)
    block_heads = triton.cdiv(_HEAD_VALUES, block_dim)
    buffers = (
        count,
        x,
        table,
        positions,
        slots,
        cache if cache and cache.dtype == "float16" else None,
    )
    sizes = heads, heads - (parts - 1) * kv_heads, parts * kv_heads, dim, table.shape[1] // 2
    _rope[(triton.cdiv(rows * heads, block_heads),)](
        *buffers, *sizes, block_heads, block_dim, **EXACT
    )


@triton.jit
def _norm_heads(
    count: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    first_column: tl.constexpr,
    heads: tl.constexpr,
    dim: tl.constexpr,
    block_heads: tl.constexpr,
    block_dim: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    head = tl.program_id(1) * block_heads + tl.arange(0, block_heads)[:, None]
    channel = tl.arange(0, block_dim)[None, :]
    inside = (head < heads) & (channel < dim)
    x += row * width + first_column + head * dim + channel
    values = tl.load(x, inside, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / dim + epsilon)[:, None]
    tl.debug_barrier()  # Threads that hold the same value must all have read it.
    tl.store(x, values * tl.load(gain + head * dim + channel, inside), inside)


def norm_heads(
    rows: int, count: Array, x: Array, gain: Array, epsilon: float, first_column: int
) -> None:
    heads, dim = gain.shape
    block_dim = triton.next_power_of_2(dim)
    block_heads = min(triton.next_power_of_2(heads), triton.cdiv(_HEAD_VALUES, block_dim))
    sizes = x.shape[1], first_column, heads, dim, block_heads, block_dim
    _norm_heads[(rows, triton.cdiv(heads, block_heads))](count, x, gain, epsilon, *sizes, **EXACT)


@triton.jit
def _move_slots(
    count: tl.tensor,
    cache: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    width: tl.tensor,
    block_moves: tl.constexpr,
    block: tl.constexpr,
) -> None:
    num_moves = tl.load(count)
    columns = tl.program_id(0) * block + tl.arange(0, block)[None, :]
    for first in range(0, num_moves, block_moves):
        moves = first + tl.arange(0, block_moves)[:, None]
        source = tl.load(sources + moves, moves < num_moves, 0).to(tl.int64)
        destination = tl.load(destinations + moves, moves < num_moves, 0).to(tl.int64)
        inside = (moves < num_moves) & (columns < width)
        values = tl.load(cache + source * width + columns, inside)
        tl.debug_barrier()  # A source may be the destination of a later move.
        tl.store(cache + destination * width + columns, values, inside)


def move_slots(count: Array, cache: Array, sources: Array, destinations: Array) -> None:
    width = math.prod(cache.shape[1:])
    grid = (triton.cdiv(width, _MOVED_VALUES),)
    _move_slots[grid](count, cache, sources, destinations, width, _MOVES, _MOVED_VALUES, **EXACT)


@triton.jit(do_not_specialize=["part_rows"])
def _add_parts(
    count: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    part_rows: tl.tensor,
    num_parts: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    total = tl.load(parts + row * width + columns, columns < width)
    for part in tl.static_range(1, num_parts):
        total += tl.load(parts + (row + part * part_rows) * width + columns, columns < width)
    tl.store(out + row * width + columns, total, columns < width)


def add_parts(rows: int, count: Array, parts: Array, num_parts: int, out: Array) -> None:
    """The parts have `rows` rows each, and are added in order."""
    grid = rows, triton.cdiv(width := out.shape[1], _HEAD_VALUES)
    _add_parts[grid](count, parts, out, rows, num_parts, width, _HEAD_VALUES, **EXACT)
