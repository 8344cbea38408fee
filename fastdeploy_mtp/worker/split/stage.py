"""What every worker of a split model does with a pass: its own layers, and then pruning."""

import time
from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, Backend, Buffer, KVCache, Rows
from fastdeploy_mtp.ipc.stage_messages import HeadPass, Layout, Odds, Pass
from fastdeploy_mtp.models.mtp_head import HeadLayer
from fastdeploy_mtp.models.probe import Probe
from fastdeploy_mtp.models.rows import Limits, make_rows
from fastdeploy_mtp.models.stack import Stack
from fastdeploy_mtp.speculative.pruning import survivors
from fastdeploy_mtp.worker.layers import KvMover
from fastdeploy_mtp.worker.split.ranks import RankGroup
from fastdeploy_mtp.worker.split.wiring import Wiring
from fastdeploy_mtp.worker.target import Target


def read_layout(rows: Rows, count: int, block_ids: list[list[int]]) -> Layout:
    fields = rows.positions, rows.slots, rows.parents, rows.table_of_row
    ranges = rows.key_ranges.read(2 * count).reshape(-1, 2)
    positions, slots, parents, table_of_row = (field.read(count) for field in fields)
    return Layout(block_ids, positions, slots, parents, table_of_row, ranges)


def _write_layout(rows: Rows, count: int, layout: Layout) -> None:
    rows.count.write([count])
    rows.positions.write(layout.positions)
    rows.slots.write(layout.slots)
    rows.parents.write(layout.parents)
    rows.table_of_row.write(layout.table_of_row)
    rows.key_ranges.write(layout.key_ranges.ravel())
    for table, block_ids in enumerate(layout.block_ids):
        rows.block_tables.write_row(table, block_ids)


class Stage:
    def __init__(
        self,
        backend: Backend,
        stack: Stack,
        limits: Limits,
        caches: Sequence[KVCache],
        wiring: Wiring,
        probe: Probe | None,
    ) -> None:
        self._stack, self._wiring, self._probe = stack, wiring, probe
        self._rows = rows = make_rows(backend, limits)
        self._move = KvMover(backend, caches, limits)
        self._forward = backend.record(lambda: stack.forward(rows, caches))

    def compute(self, batch: Pass) -> None:
        """Leaves the result in the stack."""
        self._wiring.tell_peers(Pass(batch.layout, batch.states, batch.moves))
        self._move(batch.moves)
        _write_layout(self._rows, len(batch.states), batch.layout)
        self._stack.residual.write(batch.states)
        self._forward()

    def pass_on(self, batch: Pass, with_taps: bool = True) -> None:
        """Computes, and sends the rows that survive to the next stage."""
        started, stack, count = time.perf_counter(), self._stack, len(batch.states)
        self.compute(batch)
        batch.states = stack.residual.read(count)
        if with_taps:
            batch.taps |= stack.read_own_taps(count)
        if self._probe and batch.odds and (batch.layout.parents != NO_PARENT).any():
            _prune(batch, batch.odds, self._probe)
        batch.busy_seconds += time.perf_counter() - started
        self._wiring.send_on(batch)


def _prune(batch: Pass, odds: Odds, probe: Probe) -> None:
    layout = batch.layout
    conditionals = probe.judge(batch.states, layout.parents, odds.priors)
    is_kept = survivors(layout.parents, conditionals, odds.least_chance)
    if is_kept.all():
        return
    parents = layout.parents[is_kept]
    new_rows = np.cumsum(is_kept, dtype=np.int32) - 1
    batch.layout = Layout(
        layout.block_ids,
        layout.positions[is_kept],
        layout.slots[is_kept],
        np.where(parents == NO_PARENT, parents, new_rows[parents]),
        layout.table_of_row[is_kept],
        layout.key_ranges[is_kept],
    )
    batch.states = batch.states[is_kept]
    batch.taps = {index: tap[is_kept] for index, tap in batch.taps.items()}
    batch.odds = Odds(odds.priors[is_kept], odds.least_chance, odds.origins[is_kept])


def share_head_passes(
    layer: HeadLayer, ranks: RankGroup, wiring: Wiring, target: Target, limits: Limits
) -> None:
    """Has the leader send its other ranks the input of the head's layer, each time it runs."""

    def send_input(rows: Rows, num_drafting: Buffer) -> None:
        count, drafting = int(rows.count.read(1)[0]), int(num_drafting.read(1)[0])
        # Ancestors from earlier passes are listed after the rows.
        listed = max(count, limits.sampled_rows if drafting else 0)
        residual = layer.residual.read(drafting if layer.reads_joined else count)
        joined = layer.joined.read(count if layer.reads_joined else 0)
        layout = read_layout(rows, listed, target.block_ids)
        wiring.tell_peers(HeadPass(layout, count, drafting, residual, joined))

    layer.before_run = lambda *buffers: ranks.on_host(lambda: send_input(*buffers))


class HeadPeer:
    """Another rank's part in the leader's head passes."""

    def __init__(self, backend: Backend, layer: HeadLayer, limits: Limits, cache: KVCache) -> None:
        self._layer = layer
        self._rows = rows = make_rows(backend, limits)
        self._num_drafting = backend.buffer((1,), "int32")
        self._run = backend.record(lambda: layer.run(rows, self._num_drafting, cache))

    def compute(self, batch: HeadPass) -> None:
        _write_layout(self._rows, batch.num_rows, batch.layout)
        self._num_drafting.write([batch.num_drafting])
        if len(batch.residual):
            self._layer.residual.write(batch.residual)
        if len(batch.joined):
            self._layer.joined.write(batch.joined)
        self._run()
