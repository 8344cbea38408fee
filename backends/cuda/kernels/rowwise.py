"""The light kernels: norms, gathering, RoPE and moving KV slots."""

import triton
import triton.language as tl

from . import EXACT, Array

_HALF_BOUND = tl.constexpr(65504.0)
_ROTATED_PAIRS = 2048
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
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    source, columns = row, tl.arange(0, block)
    if indices is not None:
        source = tl.load(indices + row)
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
def _saturated_half(x: tl.tensor) -> tl.tensor:
    """NaN becomes the lower bound, so that a cache holds only finite values."""
    return tl.minimum(tl.where(x > -_HALF_BOUND, x, -_HALF_BOUND), _HALF_BOUND).to(tl.float16)


@triton.jit
def _rope(
    count: tl.tensor,
    qkv: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    block_heads: tl.constexpr,
    block_half: tl.constexpr,
) -> None:
    all_heads: tl.constexpr = heads + 2 * kv_heads
    end = tl.load(count) * all_heads
    if tl.program_id(0) * block_heads >= end:
        return
    lanes = tl.program_id(0) * block_heads + tl.arange(0, block_heads)[:, None]
    row, head, channel = lanes // all_heads, lanes % all_heads, tl.arange(0, block_half)[None, :]
    inside = (lanes < end) & (channel < dim // 2)
    qkv += lanes * dim + channel
    table += tl.load(positions + row, lanes < end, 0) * dim + channel
    cos, sin = tl.load(table, inside), tl.load(table + dim // 2, inside)
    first, second = tl.load(qkv, inside), tl.load(qkv + dim // 2, inside)
    turns = head < heads + kv_heads
    low = tl.where(turns, first * cos - second * sin, first)
    high = tl.where(turns, second * cos + first * sin, second)
    tl.debug_barrier()  # Threads that hold the same value must all have read it.
    tl.store(qkv, low, inside)
    tl.store(qkv + dim // 2, high, inside)
    if cache is not None:
        slot = tl.load(slots + row, lanes < end, 0).to(tl.int64)
        cache += (slot * 2 * kv_heads + head - heads) * dim + channel
        tl.store(cache, _saturated_half(low), inside & (head >= heads))
        tl.store(cache + dim // 2, _saturated_half(high), inside & (head >= heads))


def rope(
    rows: int, count: Array, qkv: Array, table: Array, positions: Array, slots: Array, cache: Array
) -> None:
    """Rotates Q and K in place, and stores K and V if the cache is 16-bit."""
    kv_heads, dim = cache.shape[2:]
    all_heads, block_half = qkv.shape[1] // dim, triton.next_power_of_2(dim // 2)
    block_heads = triton.cdiv(_ROTATED_PAIRS, block_half)
    buffers = count, qkv, table, positions, slots, cache if cache.dtype == "float16" else None
    sizes = all_heads - 2 * kv_heads, kv_heads, dim, block_heads, block_half
    _rope[(triton.cdiv(rows * all_heads, block_heads),)](*buffers, *sizes, **EXACT)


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
    width = 2 * cache.shape[2] * cache.shape[3]
    grid = (triton.cdiv(width, _MOVED_VALUES),)
    _move_slots[grid](count, cache, sources, destinations, width, _MOVES, _MOVED_VALUES, **EXACT)
