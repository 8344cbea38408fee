"""The leader's side of starting the followers, wiring the ring and watching over both."""

import contextlib
import queue
import shutil
import threading
from collections.abc import Callable, Mapping
from typing import Any

from fastdeploy_mtp import host
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.links import Alarm, Links
from fastdeploy_mtp.ipc.messages import Clipping
from fastdeploy_mtp.ipc.process import socket_folder
from fastdeploy_mtp.ipc.stage_messages import (
    LEADER,
    Connect,
    Identity,
    Join,
    Joined,
    Load,
    Order,
    Place,
    Report,
    Tally,
)
from fastdeploy_mtp.worker.split.members import Member, Placement, place_locally
from fastdeploy_mtp.worker.split.wiring import Wiring, free_port

_TICK_SECONDS = 0.1


class Team:
    def __init__(
        self, config: EngineConfig, parent_folder: str | None = None, alarm: Alarm | None = None
    ) -> None:
        self.alarm = alarm or Alarm()
        self.hosts: dict[Place, str | None] = {}
        self._config, self._parent_folder = config, parent_folder
        self._members: dict[Place, Member] = {}
        self._tallies: dict[Place, Clipping] = {}
        self._reports: dict[Place, queue.SimpleQueue[Report]] = {}
        self._clean_up = contextlib.ExitStack()

    def start(self) -> Wiring:
        config, later = self._config, self._clean_up.callback
        stages, ranks = config.pipeline_parallel_size, config.tensor_parallel_size
        places = [Place(stage, rank) for stage in range(stages) for rank in range(ranks)]
        self.hosts, seats, self._members = _place(config, places, self._parent_folder, self.alarm)
        later(setattr, host, "seat", host.seat)
        host.seat = seats[LEADER]
        for place, member in self._members.items():
            self._tallies[place], self._reports[place] = Clipping(), queue.SimpleQueue()
            reader = threading.Thread(target=self._read, args=(place,), daemon=True)
            reader.start()
            for undo in (member.close, reader.join, member.kill):
                later(undo)
        later(shutil.rmtree, folder := socket_folder(self._parent_folder))
        links = Links(LEADER, self.hosts[LEADER], folder, config.link_timeout, self.alarm)
        later(links.close)
        return self._wire(links, seats)

    def begin_loading(self, own_identity: Callable[[], Identity]) -> None:
        """Waits until every follower is ready to, and has found what the leader has."""
        for place, prepared in self.reports().items():
            if prepared.identity:
                compare_identities(
                    own_identity(), prepared.identity, f"{place} on {self.hosts[place]}"
                )
        for member in self._members.values():
            member.send(Load())

    def _wire(self, links: Links, seats: Mapping[Place, host.Seat]) -> Wiring:
        config, stages = self._config, self._config.pipeline_parallel_size
        # A worker's sender comes before it, but for the leader's, which closes the ring.
        keys, ports, addresses = {LEADER: links.public_key}, {LEADER: free_port()}, {}
        for place, member in self._members.items():
            sender, seat = Place(place.stage - (place.rank == 0)), seats[place]
            member.send(
                Join(config, place, self.hosts[place], seat.device, seat.workers, keys[sender])
            )
            joined: Joined = self._report(place)
            keys[place], ports[place] = joined.address.public_key, joined.free_port
            addresses[place] = joined.address
        if stages > 1:
            addresses[LEADER] = links.listen(keys[Place(stages - 1)])

        def connections(place: Place) -> Connect:
            first = Place(place.stage)
            ranks = range(1, config.tensor_parallel_size) if place == first else ()
            passes_on = place == first and stages > 1
            return Connect(
                addresses[Place((place.stage + 1) % stages)] if passes_on else None,
                [addresses[Place(place.stage, rank)] for rank in ranks],
                self.hosts[first],
                ports[first],
            )

        for place, member in self._members.items():
            member.send(connections(place))
        return Wiring(config, LEADER, self.hosts[LEADER], links, self.alarm, connections(LEADER))

    def ask(self, order: Order) -> dict[Place, Any]:
        for member in self._members.values():
            member.send(order)
        return self.reports()

    def reports(self) -> dict[Place, Any]:
        return {place: self._report(place) for place in self._members}

    def clipping(self) -> Clipping:
        """The followers', up to a second late."""
        return sum(self._tallies.values(), Clipping())

    def close(self) -> None:
        """For a leader whose process lives on. Otherwise the followers end with it."""
        self.alarm.disarm()
        self._clean_up.close()

    def _report(self, place: Place) -> Any:
        while True:
            try:
                return self._reports[place].get(timeout=_TICK_SECONDS)
            except queue.Empty:
                self.alarm.check()

    def _read(self, place: Place) -> None:
        try:
            while True:
                if isinstance(report := self._members[place].receive(), Tally):
                    self._tallies[place] = report.clipping
                else:
                    self._reports[place].put(report)
        except Exception as error:  # Whatever it is, the leader must not wait for this follower.
            self.alarm.sound(error)


def _place(
    config: EngineConfig, places: list[Place], parent_folder: str | None, alarm: Alarm
) -> Placement:
    if config.distributed_executor_backend == "mp":
        return place_locally(places, parent_folder)
    try:
        from fastdeploy_mtp.worker.split.on_ray import place_on_ray
    except ImportError as error:
        raise InputError(
            f'Ray is not installed ({error}). In the source folder, run: pip install ".[ray]"'
        ) from None
    return place_on_ray(config, places, alarm)


def compare_identities(ours: Identity, theirs: Identity, whose: str) -> None:
    if ours.backend != theirs.backend:
        raise InputError(
            f"{whose} would run on {theirs.backend}, but stage 0 on {ours.backend}. Choose one for "
            "all with backend and cpu_isa"
        )
    for name in Identity.__struct_fields__:
        if getattr(ours, name) != getattr(theirs, name):
            raise InputError(f"{whose} differs from stage 0 in its {name.replace('_', ' ')}")
