"""Attention as padded batches. Sequences of like size share one, which keeps the padding small."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import functional

from fastdeploy_mtp.backend import NO_PARENT

from .cache import Cache
from .uploads import upload

# These bound the temporaries.
_MOST_ROWS, _MOST_QUERIES, _MOST_KEYS, _MOST_SCORES = 128, 4096, 1 << 16, 1 << 26


class Layout(NamedTuple):
    """The fields of Rows that attention reads. Ancestors may lie past the last real row."""

    key_ranges: np.ndarray
    table_of_row: np.ndarray
    block_tables: np.ndarray
    parents: np.ndarray
    positions: np.ndarray
    slots: np.ndarray


class _Batch(NamedTuple):
    rows: paddle.Tensor  # flat [pieces, rows]; padding repeats a piece's last row
    blocks: paddle.Tensor  # flat [pieces, blocks]
    mask: paddle.Tensor  # [pieces, rows, 1, keys], added to the scores


class Plan:
    """Made once for all layers of a pass. A piece is consecutive rows of one sequence."""

    def __init__(self, layout: Layout, size: int, block_size: int, heads: int) -> None:
        self._layout, self._block_size = layout, block_size
        rows, tables = np.arange(size), layout.table_of_row[:size]
        self._starts, ends = layout.key_ranges[: 2 * size].reshape(size, 2).T
        self._ends, self._ancestor_places = self._trace(rows, ends)
        reach = np.maximum(self._ends, self._ancestor_places.max(1, initial=0) + 1)

        run_starts = np.maximum.accumulate(rows * (np.diff(tables, prepend=-1) != 0))
        most_rows = min(_MOST_ROWS, -(-_MOST_QUERIES // heads))
        firsts = np.flatnonzero((rows - run_starts) % most_rows == 0)
        lengths = np.diff(firsts, append=size)
        ends_in_blocks = -(-np.maximum.reduceat(reach, firsts) // block_size)
        # The blocks that a window has left behind are skipped.
        skipped = np.minimum(
            np.minimum.reduceat(self._starts, firsts) // block_size, ends_in_blocks - 1
        )
        blocks = ends_in_blocks - skipped
        classes = np.ceil(np.log2(lengths) / 4) * 64 + np.ceil(np.log2(blocks) / 2)

        arrays, widths, order, end = [], [], np.zeros(size, np.int64), 0
        for each in np.unique(classes):
            [pieces] = np.nonzero(classes == each)
            height, width = lengths[pieces].max(), blocks[pieces].max()
            most_keys = min(_MOST_KEYS, _MOST_SCORES // (height * heads))
            fitting = max(1, most_keys // (width * block_size))
            for part in np.split(pieces, range(fitting, len(pieces), fitting)):
                padded = firsts[part, None] + np.minimum(np.arange(height), lengths[part, None] - 1)
                arrays += self._describe(padded, skipped[part], width)
                widths.append(width * block_size)
                order[padded.ravel()] = end + np.arange(padded.size)
                end += padded.size
        self.order, sees_any, *parts = upload([order, self._starts < ends, *arrays])
        self.sees_any = sees_any.astype("float32").reshape([-1, 1, 1])
        self.batches = [
            _Batch(parts[5 * at], parts[5 * at + 1], _mask(keys, *parts[5 * at + 2 : 5 * at + 5]))
            for at, keys in enumerate(widths)
        ]

    def _trace(self, rows: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each row's plain keys end, and where in its table its drafted ones are, or -1."""
        layout, nodes, places = self._layout, rows, [np.full(len(rows), -1)]
        while (is_draft := layout.parents[nodes] != NO_PARENT).any():
            [drafts] = np.nonzero(is_draft)
            slots, positions = layout.slots[nodes[drafts]], layout.positions[nodes[drafts]]
            tables = layout.block_tables[layout.table_of_row[drafts]]
            is_held = np.arange(tables.shape[1]) >= positions[:, None] // self._block_size
            block = ((tables == slots[:, None] // self._block_size) & is_held).argmax(1)
            is_seen = (positions >= self._starts[drafts]) & (positions < ends[drafts])
            places.append(np.full(len(rows), -1))
            place = block * self._block_size + slots % self._block_size
            places[-1][drafts] = np.where(is_seen, place, -1)
            nodes = np.where(is_draft, layout.parents[nodes], nodes)
        plain_ends = np.where(nodes == rows, ends, np.minimum(ends, layout.positions[nodes] + 1))
        return plain_ends, np.stack(places, 1)

    def _describe(self, rows: np.ndarray, skipped: np.ndarray, width: int) -> list[np.ndarray]:
        """A batch's rows and blocks, and the arguments of its mask."""
        layout, first_keys = self._layout, skipped[:, None, None] * self._block_size
        seen = self._starts[rows, None], self._ends[rows, None], self._ancestor_places[rows]
        tables = layout.block_tables[layout.table_of_row[rows[:, 0]]]
        blocks = np.take_along_axis(
            tables, np.minimum(skipped[:, None] + np.arange(width), tables.shape[1] - 1), 1
        )
        return [rows.ravel(), blocks.ravel(), *(each - first_keys for each in seen)]


def _mask(
    num_keys: int, starts: paddle.Tensor, ends: paddle.Tensor, ancestors: paddle.Tensor
) -> paddle.Tensor:
    keys = paddle.arange(int(num_keys), dtype="int32")
    visible = (keys >= starts).logical_and(keys < ends)
    for depth in range(1, ancestors.shape[2]):
        visible = visible.logical_or(keys == ancestors[..., depth : depth + 1])
    return visible.logical_not().astype("float32").unsqueeze(2) * -1e30


def attend(
    queries: paddle.Tensor, cache: Cache, plan: Plan, sinks: paddle.Tensor | None = None
) -> paddle.Tensor:
    """Takes [rows, heads, head_dim]. The scales are applied to queries and results, not to keys."""
    size, kv_heads, dim = queries.shape[0], cache.shape.kv_heads, cache.shape.head_dim
    queries = queries.reshape([size, kv_heads, -1, dim]) * cache.shape.score_scale
    group, value_dim, parts, totals = queries.shape[2], cache.shape.value_dim, [], []
    if cache.quant_type:
        queries *= cache.steps[0].unsqueeze(1)  # K's zero points cancel in the softmax.
    for batch in plan.batches:
        pieces, rows, _, keys = batch.mask.shape
        stored = cache.read_blocks(batch.blocks).reshape([-1, kv_heads, pieces, keys, dim])
        grouped = queries.gather(batch.rows).transpose([1, 0, 2, 3])
        grouped = grouped.reshape([kv_heads, pieces, rows * group, dim])
        scores = paddle.matmul(grouped, stored[0], transpose_y=True)
        masked = scores.reshape([kv_heads, pieces, rows, group, keys]) + batch.mask
        mixed = paddle.matmul(functional.softmax(masked).reshape(scores.shape), stored[-1])
        if sinks is not None:
            totals.append(
                masked.reshape([-1, keys]).logsumexp(-1).reshape([kv_heads, -1, group, 1])
            )
        parts.append(mixed.reshape([kv_heads, -1, group, dim]))
    mixed = paddle.concat(parts, 1).transpose([1, 0, 2, 3]).gather(plan.order)
    if cache.quant_type:
        mixed = (mixed - cache.zero_points[-1].unsqueeze(1)) * cache.steps[-1].unsqueeze(1)
    if sinks is not None:
        total = paddle.concat(totals, 1).transpose([1, 0, 2, 3]).gather(plan.order)
        if cache.quant_type:  # Against a sink, K's zero points do not cancel.
            total -= (queries * cache.zero_points[0].unsqueeze(1)).sum(-1, keepdim=True)
        mixed *= functional.sigmoid(total - sinks.reshape([kv_heads, group, 1]))
    return (mixed.reshape([size, -1, dim])[..., -value_dim:] * plan.sees_any).reshape([size, -1])
