"""The target's layers as the leader sees them, when other workers hold some of them."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import Backend, KVCache, Rows
from fastdeploy_mtp.ipc.messages import Clipping, Traffic
from fastdeploy_mtp.ipc.stage_messages import Move, Odds, Pass, Ping, WarmedUp
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.split.stage import Stage, read_layout
from fastdeploy_mtp.worker.split.team import Team
from fastdeploy_mtp.worker.split.wiring import Wiring

_PING_BYTES, _PINGS = 1 << 17, 3
_LATENCY_RATE = 0.05


class _Flight(NamedTuple):
    sent_at: float
    own_seconds: float
    is_alone: bool
    own_taps: dict[int, np.ndarray]  # They have no need to travel.


class Ring:
    def __init__(
        self,
        backend: Backend,
        model: Decoder,
        rows: Rows,
        caches: Sequence[KVCache],
        stage: Stage,
        team: Team,
        wiring: Wiring,
        prunes: bool,
    ) -> None:
        self.caches = caches
        self.traffic = Traffic()
        self.latency = self.seconds_per_byte = 0.0
        """Of all links together."""
        self._backend, self._model, self._rows, self._stage = backend, model, rows, stage
        self._team, self._wiring, self._prunes = team, wiring, prunes
        self._embed = backend.record(lambda: model.embed(rows))
        self._moves: list[Move] = []
        self._flights: deque[_Flight] = deque()
        if wiring.is_in_ring:
            self._time_links(wiring.num_stages)

    def begin(self, batch: Batch) -> None:
        count, stack = len(batch.token_ids), self._model.stack
        self._embed()
        layout = read_layout(self._rows, count, batch.block_ids)
        message = Pass(layout, stack.residual.read(count), self._moves)
        self._moves = []
        if not self._wiring.is_in_ring:
            return self._stage.compute(message)
        if self._prunes and any(batch.drafts):
            message.odds = Odds(batch.priors(), batch.least_chance, np.arange(count, dtype="i4"))
        self._stage.pass_on(message, with_taps=False)
        taps = {index: tap.copy() for index, tap in stack.read_own_taps(count).items()}
        flight = _Flight(time.perf_counter(), message.busy_seconds, not self._flights, taps)
        return self._flights.append(flight)

    def finish(self, batch: Batch) -> None:
        if not self._wiring.is_in_ring:
            return
        flight, started = self._flights.popleft(), time.perf_counter()
        message, size = self._wiring.receive()
        assert isinstance(message, Pass)
        now, size = time.perf_counter(), size + message.sent_bytes
        elsewhere = message.busy_seconds - flight.own_seconds + size * self.seconds_per_byte
        # Waiting behind other micro-batches says nothing of what this one's rows cost.
        if flight.is_alone and not self._flights:
            latency = max(0.0, now - flight.sent_at - elsewhere)
            self.latency += _LATENCY_RATE * (latency - self.latency)
        batch.seconds += elsewhere + self.latency - (now - started)

        pruned = len(batch.token_ids) - len(message.states)
        kept: slice | np.ndarray = slice(None)
        if pruned and message.odds:
            batch.keep((kept := message.odds.origins).tolist())
        self.traffic = Traffic(self.traffic.sent_bytes + size, self.traffic.pruned_drafts + pruned)
        batch.describe(self._rows)
        self._model.stack.residual.write(message.states)
        for index, tap in self._model.taps.items():
            tap.write(
                message.taps[index] if index in message.taps else flight.own_taps[index][kept]
            )

    def issue_rest(self) -> None:
        """All layers have run."""

    def move_kv(self, moves: Sequence[Move]) -> None:
        """They travel with the next pass, which comes before anything else touches the slots."""
        self._moves += moves

    def clipping(self) -> Clipping:
        return self._backend.clipping() + self._team.clipping()

    def reset_counts(self) -> None:
        self._backend.reset_clipping()
        self.traffic = Traffic()
        self._wiring.tell_peers(WarmedUp())
        self._wiring.send_on(WarmedUp())
        if self._wiring.is_in_ring:
            self._wiring.receive()

    def _time_links(self, links: int) -> None:
        def round_trip(size: int) -> float:
            started = time.perf_counter()
            self._wiring.send_on(Ping(bytes(size)))
            self._wiring.receive()
            return time.perf_counter() - started

        self.latency, loaded = (min(map(round_trip, [size] * _PINGS)) for size in (0, _PING_BYTES))
        self.seconds_per_byte = max(0.0, loaded - self.latency) / (links * _PING_BYTES)
