"""Takes a pass's Rows off one worker's device, and puts them on another's."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, Rows
from fastdeploy_mtp.ipc.messages import Run
from fastdeploy_mtp.ipc.stage_messages import Layout, StateLayout, WindowLayout


def read_layout(rows: Rows, count: int, runs: Sequence[Run]) -> Layout:
    fields = rows.positions, rows.slots, rows.parents, rows.table_of_row
    positions, slots, parents, table_of_row = (field.read(count) for field in fields)
    tables, ranges = [run.block_ids for run in runs], _read_ranges(rows, count)
    layout = Layout(tables, positions, slots, parents, table_of_row, ranges)
    if windowed := rows.windowed:
        tables, ranges = [run.window_block_ids for run in runs], _read_ranges(windowed, count)
        layout.windowed = WindowLayout(tables, windowed.slots.read(count), ranges)
    if rows.recurrent and rows.draft_slots is not None:
        buffers = rows.recurrent.sources, rows.recurrent.states, rows.draft_slots
        layout.recurrent = StateLayout(*(each.read(count) for each in buffers))
    if rows.rotations is not None:
        layout.rotations = rows.rotations.read(count)
    return layout


def write_layout(rows: Rows, count: int, layout: Layout) -> None:
    rows.count.write([count])
    rows.positions.write(layout.positions)
    rows.parents.write(layout.parents)
    rows.table_of_row.write(layout.table_of_row)
    if rows.rotations is not None and layout.rotations is not None and len(layout.rotations):
        rows.rotations.write(layout.rotations)
    _write_group(rows, layout)
    if rows.windowed and layout.windowed:
        _write_group(rows.windowed, layout.windowed)
    if rows.recurrent and rows.draft_slots is not None and layout.recurrent:
        rows.recurrent.sources.write(layout.recurrent.sources)
        rows.recurrent.states.write(layout.recurrent.states)
        rows.draft_slots.write(layout.recurrent.draft_slots)


def select_rows(layout: Layout, is_kept: np.ndarray) -> Layout:
    """The parent of every row that is kept must be kept too."""
    parents, new_rows = layout.parents[is_kept], np.cumsum(is_kept, dtype=np.int32) - 1
    kept = Layout(
        layout.block_ids,
        layout.positions[is_kept],
        layout.slots[is_kept],
        np.where(parents == NO_PARENT, parents, new_rows[parents]),
        layout.table_of_row[is_kept],
        layout.key_ranges[is_kept],
    )
    if window := layout.windowed:
        kept.windowed = WindowLayout(
            window.block_ids, window.slots[is_kept], window.key_ranges[is_kept]
        )
    if state := layout.recurrent:
        fields = state.sources, state.states, state.draft_slots
        kept.recurrent = StateLayout(*(each[is_kept] for each in fields))
    if layout.rotations is not None:
        kept.rotations = layout.rotations[is_kept]
    return kept


def _read_ranges(rows: Rows, count: int) -> np.ndarray:
    return rows.key_ranges.read(2 * count).reshape(-1, 2)


def _write_group(rows: Rows, layout: Layout | WindowLayout) -> None:
    rows.slots.write(layout.slots)
    rows.key_ranges.write(layout.key_ranges.ravel())
    for table, block_ids in enumerate(layout.block_ids):
        rows.block_tables.write_row(table, block_ids)
