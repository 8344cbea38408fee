"""A follower's process: holds some layers, and computes the passes that reach it."""

import dataclasses
import gc
import time
import warnings
from pathlib import Path

from fastdeploy_mtp import host
from fastdeploy_mtp.backend import Backend
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.links import Alarm, Links
from fastdeploy_mtp.ipc.messages import Clipping
from fastdeploy_mtp.ipc.process import Channel, abandon, run_child
from fastdeploy_mtp.ipc.stage_messages import (
    Allocated,
    HeadPass,
    Join,
    Joined,
    Loaded,
    Order,
    Pass,
    Prepared,
    Tally,
    WarmedUp,
)
from fastdeploy_mtp.models.files import hub_name
from fastdeploy_mtp.worker.blueprint import Blueprint
from fastdeploy_mtp.worker.holding import Holding
from fastdeploy_mtp.worker.split.stage import HeadPeer, Stage
from fastdeploy_mtp.worker.split.wiring import Wiring, free_port

_TALLY_SECONDS = 0.5


class Tallier:
    """Tells the leader now and then how much has been clipped."""

    def __init__(self, backend: Backend, leader: Channel) -> None:
        self._backend, self._leader = backend, leader
        self._told, self._due = Clipping(), float("inf")

    def start(self) -> None:
        self._backend.reset_clipping()
        self._due = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) > self._due:
            self._due = now + _TALLY_SECONDS
            if (clipping := self._backend.clipping()) != self._told:
                self._leader.send(Tally(clipping))
                self._told = clipping


def as_seen_here(config: EngineConfig) -> EngineConfig:
    """On another machine, what the leader has downloaded goes by its name again."""

    def find(path: str) -> str:
        return path if Path(path).exists() else hub_name(Path(path)) or path

    speculative = config.speculative_config
    speculative = dataclasses.replace(
        speculative, model=speculative.model and find(speculative.model)
    )
    return dataclasses.replace(config, model=find(config.model), speculative_config=speculative)


def serve(leader: Channel) -> None:
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.
    join: Join = leader.receive()
    config, host.seat = as_seen_here(join.config), host.Seat(join.device, join.workers_on_host)
    alarm = Alarm(lambda error: abandon(leader, error))
    links = Links(join.place, join.host, leader.folder, config.link_timeout, alarm)
    leader.send(Joined(links.listen(join.sender_key), free_port()))
    wiring = Wiring(config, join.place, join.host, links, alarm, leader.receive())

    blueprint = Blueprint(config)
    held = Holding(blueprint, wiring)
    leader.send(Prepared(held.identity() if join.host else None))
    leader.receive()
    held.load()
    leader.send(Loaded(held.backend.weight_bytes))
    leader.receive()
    leader.send(held.room())
    caches, head_cache = held.allocate(leader.receive().num_blocks)
    backend, limits = held.backend, blueprint.limits
    stage = Stage(backend, held.stack, limits, caches, wiring, blueprint.probe_at(join.place))
    head = HeadPeer(backend, held.head_layer, limits, head_cache) if held.head_layer else None
    host.return_freed_memory()
    gc.freeze()
    leader.send(Allocated())
    follow(wiring, stage, head, Tallier(backend, leader))


def follow(wiring: Wiring, stage: Stage, head: HeadPeer | None, tally: Tallier) -> None:
    while True:
        message, size = wiring.receive(on_idle=tally)
        if isinstance(message, Pass):
            message.sent_bytes += size
            (stage.pass_on if wiring.is_in_ring else stage.compute)(message)
        elif isinstance(message, HeadPass):
            assert head
            head.compute(message)
        else:
            if isinstance(message, WarmedUp):
                tally.start()
                wiring.tell_peers(message)
            wiring.send_on(message)
        tally()


if __name__ == "__main__":
    run_child(Order, serve)
