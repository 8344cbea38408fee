"""Paged attention on tensor cores, with one arithmetic for prefill, decoding and trees.

Keys are cut into splits of fixed logical positions. Each split's softmax starts afresh, and the
results are folded in order, by whichever program holds them. A key that a row cannot see adds
exactly nothing, so a row's company does not matter. custom_ops/cuda/attention_ops.h makes the plan.
"""

from math import e, gcd, log2, prod
from typing import NamedTuple

import triton
import triton.language as tl

from fastdeploy_mtp.backend import CacheShape

from . import EXACT, Array

SPLIT_KEYS = 256
TASK_FIELDS = 5
_SPLIT_KEYS, _TASK_FIELDS = tl.constexpr(SPLIT_KEYS), tl.constexpr(TASK_FIELDS)
_NOTHING = tl.constexpr(-1e30)  # Unlike -inf, it can be subtracted from itself.
_LOG2_E = tl.constexpr(log2(e))
_FOLDED_VALUES = 2048


class Cache(NamedTuple):
    slots: Array  # [slots, *shape.slot], fp16 or uint8
    scales: Array | None  # float32 [steps and zero points, *shape.slot]
    is_fp8: bool
    shape: CacheShape


class Plan(NamedTuple):
    num_tasks: Array
    tasks: Array
    partials_of_row: Array
    first_displaced: Array
    paths: Array
    # The partial results: [capacity, heads, value_dim], and a peak and a total for each.
    sums: Array
    softmaxes: Array


def _tile(group: int, dim: int) -> tuple[int, int]:
    """The queries and keys that a program holds at once."""
    queries, keys = (64, 64) if dim <= 128 else (16, 32 if dim <= 256 else 16)
    return max(queries, triton.next_power_of_2(group)), keys


def _group(heads: int, shape: CacheShape) -> int:
    """The heads that one program takes. All share a latent, but too many would not fit."""
    return gcd(heads, 16) if shape.latent else heads // shape.kv_heads


def rows_per_task(heads: int, shape: CacheShape) -> int:
    group = _group(heads, shape)
    return _tile(group, shape.value_dim)[0] // group


@triton.jit
def _as_half(stored: tl.tensor, is_fp8: tl.constexpr) -> tl.tensor:
    """Widens codes by moving bits, which any GPU can. FP8 comes out 256 times too small."""
    if stored.dtype == tl.uint8:
        codes = stored.to(tl.uint16)
        if is_fp8:
            stored = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.float16, bitcast=True)
        else:
            # 0x6400 is 1024, whose last place is 1. int8 codes are stored plus 128.
            stored = (codes | 0x6400).to(tl.float16, bitcast=True) - 1152.0
    return stored


@triton.jit
def _fold(
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    next_sums: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
) -> tl.tensor:
    both = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - both), tl.exp2(next_peak - both)
    return sums * old[:, None] + next_sums * new[:, None], both, total * old + next_total * new


@triton.jit
def _attend(
    num_tasks: tl.tensor,
    tasks: tl.tensor,
    partials_of_row: tl.tensor,
    first_displaced: tl.tensor,
    paths: tl.tensor,
    all_sums: tl.tensor,
    softmaxes: tl.tensor,
    qkv: tl.tensor,
    key_ranges: tl.tensor,
    positions: tl.tensor,
    table_of_row: tl.tensor,
    block_tables: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    score_scale: tl.tensor,
    table_width: tl.tensor,
    path_width: tl.constexpr,
    block_size: tl.constexpr,
    qkv_width: tl.constexpr,
    heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    extra: tl.constexpr,
    slot_width: tl.constexpr,
    is_fp8: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
    tile_extra: tl.constexpr,
) -> None:
    """A latent key has `extra` channels, and then the `dim` that are also its value."""
    channels, extras = tl.arange(0, tile_dim)[None, :], tl.arange(0, tile_extra)[None, :]
    lanes = tl.arange(0, tile_queries)
    head = tl.program_id(0) * group + lanes % group
    key_channels = (extra if extra else tl.program_id(0) * dim) + channels
    for index in range(tl.program_id(1), tl.load(num_tasks), tl.num_programs(1)):
        task = tasks + index * _TASK_FIELDS
        first_row, first_split = tl.load(task), tl.load(task + 2)
        rows, is_real = first_row + lanes // group, lanes // group < tl.load(task + 1)
        inside = is_real[:, None] & (channels < dim)
        starts = tl.load(key_ranges + 2 * rows, is_real, 1 << 30)
        ends = tl.load(key_ranges + 2 * rows + 1, is_real, 0)
        first_key, end_key = tl.min(starts) // tile_keys * tile_keys, tl.max(ends)
        table = block_tables + tl.load(table_of_row + first_row) * table_width
        # Rows share a task only where they see the same slots, so the first speaks for all.
        displaced, position = tl.load(first_displaced + first_row), tl.load(positions + first_row)
        result = (
            tl.load(partials_of_row + 2 * rows, is_real, 0) + tl.load(task + 4)
        ) * heads + head
        result_sums = all_sums + result[:, None].to(tl.int64) * dim + channels

        query_starts = qkv + (rows.to(tl.int64) * qkv_width + head * (extra + dim))[:, None]
        queries = tl.load(query_starts + extra + channels, inside, 0.0)
        if scales is not None:
            # K's zero points shift all of a query's scores alike, which a softmax ignores.
            queries *= tl.load(scales + key_channels, channels < dim, 0.0)
        # Scaled to fit fp16, however large or small they are.
        size = tl.maximum(tl.max(tl.abs(queries), 1), 1e-30)
        if extra:
            others = tl.load(query_starts + extras, is_real[:, None] & (extras < extra), 0.0)
            if scales is not None:
                others *= tl.load(scales + extras, extras < extra, 0.0)
            size = tl.maximum(size, tl.max(tl.abs(others), 1))
            others = (others / size[:, None]).to(tl.float16)
        queries = (queries / size[:, None]).to(tl.float16)
        size *= score_scale

        for split in range(first_split, tl.load(task + 3)):
            sums = tl.zeros((tile_queries, tile_dim), tl.float32)
            peak = tl.full((tile_queries,), _NOTHING, tl.float32)
            total = tl.zeros((tile_queries,), tl.float32)
            low = tl.maximum(split * _SPLIT_KEYS, first_key)
            for first in range(low, tl.minimum((split + 1) * _SPLIT_KEYS, end_key), tile_keys):
                keys = first + tl.arange(0, tile_keys)
                blocks = tl.load(table + keys // block_size, keys < end_key, 0)
                on_path = (keys >= displaced) & (keys <= position)
                slots = tl.load(paths + first_row * path_width + position - keys, on_path, 0)
                slots = tl.where(on_path, slots, blocks * block_size + keys % block_size)
                stored = cache + slots[:, None].to(tl.int64) * slot_width
                exists = (keys < end_key)[:, None] & (channels < dim)

                key_tile = _as_half(tl.load(stored + key_channels, exists, 0), is_fp8)
                scores = tl.dot(queries, tl.trans(key_tile))
                if extra:
                    rest = tl.load(stored + extras, (keys < end_key)[:, None] & (extras < extra), 0)
                    scores = tl.dot(others, tl.trans(_as_half(rest, is_fp8)), scores)
                scores *= size[:, None]
                visible = (keys[None, :] >= starts[:, None]) & (keys[None, :] < ends[:, None])
                scores = tl.where(visible, scores, float("-inf"))
                next_peak = tl.maximum(peak, tl.max(scores, 1))
                kept = tl.exp2(peak - next_peak)
                weights = tl.exp2(scores - next_peak[:, None]).to(tl.float16)
                # The total is of the rounded weights, or V's zero points would not cancel.
                total = total * kept + tl.sum(weights.to(tl.float32), 1)
                if extra:
                    value_tile = key_tile
                else:
                    values = stored + slot_width // 2 + key_channels
                    value_tile = _as_half(tl.load(values, exists, 0), is_fp8)
                sums = tl.dot(weights, value_tile, sums * kept[:, None])
                peak = next_peak

            # Earlier splits wait in memory: a second accumulator would not fit in registers.
            if split > first_split:
                tl.debug_barrier()
                sums, peak, total = _fold(
                    tl.load(result_sums, inside, 0.0),
                    tl.load(softmaxes + 2 * result, is_real, 0.0),
                    tl.load(softmaxes + 2 * result + 1, is_real, 0.0),
                    sums,
                    peak,
                    total,
                )
                tl.debug_barrier()
            tl.store(result_sums, sums, inside)
            tl.store(softmaxes + 2 * result, peak, is_real)
            tl.store(softmaxes + 2 * result + 1, total, is_real)


@triton.jit
def _finish(
    count: tl.tensor,
    partials_of_row: tl.tensor,
    all_sums: tl.tensor,
    softmaxes: tl.tensor,
    scales: tl.tensor,
    qkv: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    code_unit: tl.tensor,
    score_scale: tl.tensor,
    qkv_width: tl.constexpr,
    heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    extra: tl.constexpr,
    slot_width: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_dim: tl.constexpr,
) -> None:
    end = tl.load(count) * heads
    if tl.program_id(0) * tile_heads >= end:
        return
    lanes = tl.program_id(0) * tile_heads + tl.arange(0, tile_heads)
    head, channels = lanes % heads, tl.arange(0, tile_dim)[None, :]
    inside = (lanes < end)[:, None] & (channels < dim)
    first = tl.load(partials_of_row + lanes // heads * 2, lanes < end, 0)
    parts = tl.load(partials_of_row + lanes // heads * 2 + 1, lanes < end, 0)
    sums = tl.zeros((tile_heads, tile_dim), tl.float32)
    peak = tl.full((tile_heads,), _NOTHING, tl.float32)
    total = tl.zeros((tile_heads,), tl.float32)
    for part in tl.range(tl.max(parts), num_stages=4):
        result, exists = (first + part) * heads + head, part < parts
        result_sums = all_sums + result[:, None].to(tl.int64) * dim + channels
        sums, peak, total = _fold(
            sums,
            peak,
            total,
            tl.load(result_sums, inside & exists[:, None], 0.0),
            tl.load(softmaxes + 2 * result, exists, _NOTHING),
            tl.load(softmaxes + 2 * result + 1, exists, 0.0),
        )
    sees_none = (total == 0)[:, None]
    mixed = sums / tl.where(sees_none, 1.0, total[:, None])
    if scales is not None:
        kv_head = head // (heads if extra else group)
        steps = scales + (extra if extra else slot_width // 2) + kv_head[:, None] * dim + channels
        zero_points = tl.load(steps + slot_width, inside)
        mixed = (mixed * code_unit - zero_points) * tl.load(steps, inside)
    if sinks is not None:
        sink = tl.load(sinks + head)
        if scales is not None:  # The sink must shift as K's zero points shifted the scores.
            key_steps = scales + (head // group)[:, None] * dim + channels
            shifts = tl.load(key_steps, inside, 0.0) * tl.load(key_steps + slot_width, inside, 0.0)
            queries = (
                qkv + ((lanes // heads).to(tl.int64) * qkv_width + head * dim)[:, None] + channels
            )
            sink += tl.sum(tl.load(queries, inside, 0.0) * shifts, 1) * score_scale
        mixed *= (total / (total + tl.exp2(tl.minimum(sink * _LOG2_E - peak, 126.0))))[:, None]
    out += lanes[:, None].to(tl.int64) * dim + channels
    tl.store(out, tl.where(sees_none, 0.0, mixed), inside)


def attend(
    rows: int,
    count: Array,
    plan: Plan,
    qkv: Array,
    layout: tuple[Array, Array, Array, Array],
    cache: Cache,
    sinks: Array | None,
    out: Array,
    programs: int,
) -> None:
    """`layout` holds the key ranges, the positions, each row's table, and the block tables."""
    shape, dim = cache.shape, cache.shape.value_dim
    heads, extra = out.shape[1] // dim, shape.head_dim - dim
    group = _group(heads, shape)
    sizes = heads, group, dim, extra, prod(shape.slot)
    tile_dim, tile_extra = (max(16, triton.next_power_of_2(each)) for each in (dim, extra))
    code_unit = 256.0 if cache.is_fp8 else 1.0
    _attend[(heads // group, triton.cdiv(programs, heads // group))](
        *plan,
        qkv,
        *layout,
        cache.slots,
        cache.scales,
        code_unit * log2(e) * shape.score_scale,
        layout[-1].shape[1],
        plan.paths.shape[1],
        shape.block_size,
        qkv.shape[1],
        *sizes,
        cache.is_fp8,
        *_tile(group, dim),
        tile_dim,
        tile_extra,
        num_stages=3,
        **EXACT,
    )
    buffers = count, plan.partials_of_row, plan.sums, plan.softmaxes, cache.scales, qkv, sinks, out
    tile_heads = triton.cdiv(_FOLDED_VALUES, tile_dim)
    _finish[(triton.cdiv(rows * heads, tile_heads),)](
        *buffers, code_unit, shape.score_scale, qkv.shape[1], *sizes, tile_heads, tile_dim, **EXACT
    )
