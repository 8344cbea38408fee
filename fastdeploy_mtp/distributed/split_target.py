"""The target's layers as the driver sees them, when other workers hold some of them."""

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import Backend
from fastdeploy_mtp.distributed.connections import Connections
from fastdeploy_mtp.distributed.layout import read_layout
from fastdeploy_mtp.distributed.pruning import keep_rows, priors
from fastdeploy_mtp.distributed.stage import Stage
from fastdeploy_mtp.ipc.messages import DRIVER, Moves, Traffic
from fastdeploy_mtp.ipc.stage_messages import Pass, Ping, Pruning, WarmedUp
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.target import Target

_PING_BYTES, _PINGS = 1 << 17, 3
_LATENCY_RATE = 0.05


class _InFlight(NamedTuple):
    sent_at: float
    own_seconds: float
    is_alone: bool
    own_aux: dict[int, np.ndarray]  # This stage's auxiliary hidden states have no need to travel.


class SplitTarget(Target):
    """A batch runs through this worker's layers, visits each later stage, and comes back."""

    def __init__(
        self, backend: Backend, model: Decoder, plan: LoadPlan, connections: Connections
    ) -> None:
        super().__init__(backend, model, plan.limits)
        self.traffic = Traffic()
        self.latency = self.seconds_per_byte = 0.0
        """Both are summed over the links between stages."""
        self._stage = Stage(backend, model.stack, plan.limits, connections, plan.probe_at(DRIVER))
        self._connections, self._prunes = connections, bool(plan.probes)
        self._moves = Moves()
        self._in_flight: deque[_InFlight] = deque()

        def after_layers() -> None:
            model.normalize(self.rows.count)
            self._issue_logits()

        self._embed = backend.record(lambda: model.embed(self.rows))
        self._after_layers = backend.record(after_layers)
        if connections.links_stages:
            self._time_links(connections.num_stages)

    def forward(self, batch: Batch) -> None:
        self.send(batch)
        self.receive(batch)

    def send(self, batch: Batch, prune_below: float = 0.0) -> None:
        """Runs the first stage, and passes the hidden states on."""
        count, stack = len(batch.token_ids), self.model.stack
        self._write_inputs(batch)
        self._embed()
        layout = read_layout(self.rows, count, self.runs)
        message = Pass(layout, stack.residual.read(count), self._moves)
        self._moves = Moves()
        if stack.per_layer_inputs is not None:
            message.per_layer_inputs = stack.per_layer_inputs.read(count)
        if not self._connections.links_stages:
            self._stage.compute(message)
            return
        if self._prunes and any(batch.drafts):
            message.pruning = Pruning(priors(batch), prune_below, np.arange(count, dtype="i4"))
        self._stage.pass_on(message, with_aux=False)
        aux = {index: each.copy() for index, each in stack.read_aux_hidden_states(count).items()}
        is_alone = not self._in_flight
        self._in_flight.append(_InFlight(time.perf_counter(), message.busy_seconds, is_alone, aux))

    def receive(self, batch: Batch) -> float:
        """Computes the logits of the oldest batch that was sent, which may have lost some drafts.

        Returns the seconds that the batch spent waiting behind others.
        """
        seconds_queued = self._receive_states(batch) if self._connections.links_stages else 0.0
        self._select(batch.sampled_rows)
        self._after_layers()
        return seconds_queued

    def move_kv(self, moves: Moves) -> None:
        if self._connections.links_stages:
            # They travel with the next pass, which comes before anything else touches the slots.
            self._moves.extend(moves)
        else:
            self._stage.move_kv(moves)

    def end_warm_up(self) -> None:
        """Has every worker start its counters from zero."""
        self.traffic = Traffic()
        self._connections.tell_peers(WarmedUp())
        self._connections.send_on(WarmedUp())
        if self._connections.links_stages:
            self._connections.receive()

    def _receive_states(self, batch: Batch) -> float:
        sent = self._in_flight.popleft()
        message, size = self._connections.receive()
        assert isinstance(message, Pass)
        away, size = time.perf_counter() - sent.sent_at, size + message.sent_bytes
        working = message.busy_seconds - sent.own_seconds + size * self.seconds_per_byte
        if sent.is_alone and not self._in_flight:
            self.latency += _LATENCY_RATE * (max(0.0, away - working) - self.latency)

        pruned = len(batch.token_ids) - len(message.states)
        kept: slice | np.ndarray = slice(None)
        if pruned and message.pruning:
            keep_rows(batch, (kept := message.pruning.origins).tolist())
        self.traffic = Traffic(self.traffic.sent_bytes + size, self.traffic.pruned_drafts + pruned)
        batch.write_to(self.rows)
        self.model.stack.residual.write(message.states)
        aux = message.aux_hidden_states | {
            index: each[kept] for index, each in sent.own_aux.items()
        }
        for index, buffer in self.model.aux_hidden_states.items():
            buffer.write(aux[index])
        return away - working - self.latency

    def _time_links(self, links: int) -> None:
        def round_trip(size: int) -> float:
            started = time.perf_counter()
            self._connections.send_on(Ping(bytes(size)))
            self._connections.receive()
            return time.perf_counter() - started

        self.latency, loaded = (min(map(round_trip, [size] * _PINGS)) for size in (0, _PING_BYTES))
        self.seconds_per_byte = max(0.0, loaded - self.latency) / (links * _PING_BYTES)
