"""What every worker of a split model does with a pass: its own layers, and then pruning."""

import time

from fastdeploy_mtp.backend import NO_PARENT, Backend
from fastdeploy_mtp.distributed.connections import Connections
from fastdeploy_mtp.distributed.layout import write_layout
from fastdeploy_mtp.distributed.pruning import prune
from fastdeploy_mtp.ipc.messages import Moves
from fastdeploy_mtp.ipc.stage_messages import Pass
from fastdeploy_mtp.models.kv_mover import KVMover
from fastdeploy_mtp.models.probe import Probe
from fastdeploy_mtp.models.rows import Limits, make_rows
from fastdeploy_mtp.models.stack import LayerStack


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
        self._move = KVMover(backend, stack, limits)
        self._forward = backend.record(lambda: stack.forward(rows))

    def move_kv(self, moves: Moves) -> None:
        self._connections.tell_peers(moves)
        self._move(moves)

    def compute(self, message: Pass) -> None:
        """Leaves the result in the stack."""
        inputs = message.per_layer_inputs
        self._connections.tell_peers(Pass(message.layout, message.states, message.moves, inputs))
        self._move(message.moves)
        write_layout(self._rows, len(message.states), message.layout)
        self._stack.residual.write(message.states)
        if self._stack.per_layer_inputs is not None and inputs is not None:
            self._stack.per_layer_inputs.write(inputs)
        self._forward()

    def pass_on(self, message: Pass, with_aux: bool = True) -> None:
        """Computes, and sends the rows that survive to the next stage."""
        started, stack, count = time.perf_counter(), self._stack, len(message.states)
        self.compute(message)
        message.states = stack.residual.read(count)
        if not stack.passes_inputs_on:
            message.per_layer_inputs = None
        if with_aux:
            message.aux_hidden_states |= stack.read_aux_hidden_states(count)
        if self._probe and message.pruning and (message.layout.parents != NO_PARENT).any():
            prune(message, message.pruning, self._probe)
        message.busy_seconds += time.perf_counter() - started
        self._connections.send_on(message)
