"""What every worker of a split model does with a pass: its own layers, and then pruning."""

import time

from fastdeploy_mtp.backend import NO_PARENT, Backend, Rows
from fastdeploy_mtp.distributed.connections import Connections
from fastdeploy_mtp.distributed.pruning import prune
from fastdeploy_mtp.ipc.stage_messages import Layout, Pass
from fastdeploy_mtp.models.layers.kv_cache import KVMover
from fastdeploy_mtp.models.probe import Probe
from fastdeploy_mtp.models.rows import Limits, make_rows
from fastdeploy_mtp.models.stack import LayerStack


def read_layout(rows: Rows, count: int, block_ids: list[list[int]]) -> Layout:
    fields = rows.positions, rows.slots, rows.parents, rows.table_of_row
    ranges = rows.key_ranges.read(2 * count).reshape(-1, 2)
    positions, slots, parents, table_of_row = (field.read(count) for field in fields)
    return Layout(block_ids, positions, slots, parents, table_of_row, ranges)


def write_layout(rows: Rows, count: int, layout: Layout) -> None:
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
        stack: LayerStack,
        limits: Limits,
        connections: Connections,
        probe: Probe | None,
    ) -> None:
        self._stack, self._connections, self._probe = stack, connections, probe
        self._rows = rows = make_rows(backend, limits)
        self._move = KVMover(backend, stack.caches, limits)
        self._forward = backend.record(lambda: stack.forward(rows))

    def compute(self, message: Pass) -> None:
        """Leaves the result in the stack."""
        self._connections.tell_peers(Pass(message.layout, message.states, message.moves))
        self._move(message.moves)
        write_layout(self._rows, len(message.states), message.layout)
        self._stack.residual.write(message.states)
        self._forward()

    def pass_on(self, message: Pass, with_aux: bool = True) -> None:
        """Computes, and sends the rows that survive to the next stage."""
        started, stack, count = time.perf_counter(), self._stack, len(message.states)
        self.compute(message)
        message.states = stack.residual.read(count)
        if with_aux:
            message.aux_hidden_states |= stack.read_aux_hidden_states(count)
        if self._probe and message.pruning and (message.layout.parents != NO_PARENT).any():
            prune(message, message.pruning, self._probe)
        message.busy_seconds += time.perf_counter() - started
        self._connections.send_on(message)
