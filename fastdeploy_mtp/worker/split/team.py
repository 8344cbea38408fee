"""The leader's side of starting the followers, wiring the ring and watching over both."""

import queue
import shutil
import threading
from collections.abc import Callable
from typing import Any

from fastdeploy_mtp import host
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.links import Alarm, Links
from fastdeploy_mtp.ipc.messages import Clipping
from fastdeploy_mtp.ipc.process import socket_folder
from fastdeploy_mtp.ipc.stage_messages import (
    LEADER,
    Join,
    Joined,
    Load,
    Order,
    Place,
    Report,
    Tally,
)
from fastdeploy_mtp.worker.split.members import Placement, place_locally
from fastdeploy_mtp.worker.split.wiring import Wiring, free_port

_TICK_SECONDS = 0.1


class Team:
    def __init__(
        self, config: EngineConfig, parent_folder: str | None = None, alarm: Alarm | None = None
    ) -> None:
        self.alarm = alarm or Alarm()
        self._config = config
        stages, ranks = config.pipeline_parallel_size, config.tensor_parallel_size
        places = [Place(stage, rank) for stage in range(stages) for rank in range(ranks)]
        self.hosts, self._seats, self._members = _place(config, places, parent_folder)
        host.seat = self._seats[LEADER]
        self._folder = socket_folder(parent_folder)
        self._links = Links(
            LEADER, self.hosts[LEADER], self._folder, config.link_timeout, self.alarm
        )
        self._tallies = dict.fromkeys(self._members, Clipping())
        self._reports: dict[Place, queue.SimpleQueue[Report]] = {
            place: queue.SimpleQueue() for place in self._members
        }
        self._readers = [
            threading.Thread(target=self._read, args=(place,), daemon=True)
            for place in self._members
        ]
        for reader in self._readers:
            reader.start()

    def wire(self, fingerprint: Callable[[], str]) -> Wiring:
        """Each follower then loads its weights, and reports that."""
        config, stages = self._config, self._config.pipeline_parallel_size
        # A worker's sender comes before it, but for the leader's, which closes the ring.
        keys, ports, addresses = {LEADER: self._links.public_key}, {LEADER: free_port()}, {}
        for place, member in self._members.items():
            sender, seat = Place(place.stage - (place.rank == 0)), self._seats[place]
            member.send(
                Join(config, place, self.hosts[place], seat.device, seat.workers, keys[sender])
            )
            joined: Joined = self._report(place)
            keys[place], ports[place] = joined.address.public_key, joined.free_port
            addresses[place] = joined.address
        if stages > 1:
            addresses[LEADER] = self._links.listen(keys[Place(stages - 1)])

        def load(place: Place) -> Load:
            first, is_remote = Place(place.stage), self.hosts[place] != self.hosts[LEADER]
            ranks = range(1, config.tensor_parallel_size) if place == first else ()
            passes_on = place == first and stages > 1
            return Load(
                addresses[Place((place.stage + 1) % stages)] if passes_on else None,
                [addresses[Place(place.stage, rank)] for rank in ranks],
                self.hosts[first],
                ports[first],
                fingerprint() if is_remote else None,
            )

        for place, member in self._members.items():
            member.send(load(place))
        return Wiring(config, LEADER, self.hosts[LEADER], self._links, self.alarm, load(LEADER))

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
        for member in self._members.values():
            member.kill()
        for reader, member in zip(self._readers, self._members.values(), strict=True):
            reader.join()
            member.close()
        self._links.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        host.seat = host.Seat()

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


def _place(config: EngineConfig, places: list[Place], parent_folder: str | None) -> Placement:
    if config.distributed_executor_backend == "mp":
        return place_locally(places, parent_folder)
    try:
        from fastdeploy_mtp.worker.split.on_ray import place_on_ray
    except ImportError as error:
        raise InputError(
            f'Ray is not installed ({error}). In the source folder, run: pip install ".[ray]"'
        ) from None
    return place_on_ray(config, places)
