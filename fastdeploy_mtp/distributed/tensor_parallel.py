"""Tensor parallelism: a back end whose recorded passes can stop to add up the ranks' results."""

import functools
import os
from collections.abc import Callable
from typing import Any, cast

from fastdeploy_mtp.backend import (
    Backend,
    Buffer,
    Collectives,
    RecordedCollectives,
    Rendezvous,
    create_backend,
)
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.connections import Connections
from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.ipc.links import Alarm
from fastdeploy_mtp.models.sharding import Shard

Step = Callable[[], None]


class RankGroup:
    """Stands in for the back end. A pass is recorded in pieces, with the host's steps between."""

    def __init__(self, backend: Backend, rendezvous: Rendezvous, alarm: Alarm) -> None:
        if not isinstance(backend, Collectives | RecordedCollectives):
            raise InputError(f"{backend.description} does not support tensor_parallel_size")
        self.join = functools.partial(backend.join_ranks, rendezvous)
        """Call it only once every rank is ready to, since nothing can interrupt it."""
        self.shard = Shard(rendezvous.rank, rendezvous.size)
        self.backend = cast(Backend, self)
        self._backend, self._collectives, self._alarm = backend, backend, alarm
        self._steps: list[Step] = []
        self._ops: list[Step] | None = None  # since the last step, while recording

    def __getattr__(self, name: str) -> Any:
        found, ops = getattr(self._backend, name), self._ops
        if ops is None:
            return found
        return lambda *args, **options: self._defer(functools.partial(found, *args, **options))

    def record(self, run_pass: Step) -> Step:
        steps = self._steps = []
        self._ops = []
        run_pass()
        self._end_piece()
        self._ops = None
        return functools.partial(self._replay, steps)

    def on_host(self, step: Step) -> None:
        """Makes `step` a part of the pass that is being recorded."""
        self._end_piece()
        self._steps.append(step)

    def all_reduce(self, count: Buffer, x: Buffer) -> None:
        if isinstance(collectives := self._collectives, Collectives):
            self.on_host(functools.partial(_sum, collectives, count, x))
        elif self._ops is None:
            collectives.all_reduce(count, x)
        else:
            self._defer(functools.partial(collectives.all_reduce, count, x))

    def _replay(self, steps: list[Step]) -> None:
        try:
            _run(steps)
        except (RuntimeError, OSError) as error:
            self._alarm.sound_unless_explained(EngineError(f"summing over ranks failed: {error}"))
            self._alarm.check()

    def _defer(self, op: Step) -> None:
        assert self._ops is not None
        self._ops.append(op)

    def _end_piece(self) -> None:
        if self._ops:
            self._steps.append(self._backend.record(functools.partial(_run, self._ops)))
            self._ops = []


def create_rank_backend(
    config: EngineConfig, connections: Connections
) -> tuple[Backend, RankGroup | None]:
    if config.tensor_parallel_size == 1:
        return create_backend(config), None
    os.environ.setdefault("GLOG_minloglevel", "1")  # Paddle would log each connection.
    ranks = RankGroup(create_backend(config), connections.rendezvous, connections.alarm)
    return ranks.backend, ranks


def _sum(collectives: Collectives, count: Buffer, x: Buffer) -> None:
    if rows := int(count.read(1)[0]):
        collectives.sum_over_ranks(rows, x)


def _run(steps: list[Step]) -> None:
    for step in steps:
        step()
