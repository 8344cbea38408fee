"""Followers as processes on this machine."""

from typing import Any, NamedTuple, Protocol

from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.host import Seat
from fastdeploy_mtp.ipc.process import SINGLE_THREADED, Child
from fastdeploy_mtp.ipc.stage_messages import Order, Place, Report

FOLLOWER_MODULE = "fastdeploy_mtp.worker.split"


class Member(Protocol):
    """The leader's handle on a follower."""

    def send(self, order: Order) -> None: ...

    def receive(self) -> Report:
        """Raises if the follower fails or dies."""

    def kill(self) -> None:
        """Wakes a thread that is waiting in receive()."""

    def close(self) -> None: ...


class Placement(NamedTuple):
    """Where the workers are. The leader has a host and a seat, but is no member."""

    hosts: dict[Place, str | None]
    seats: dict[Place, Seat]
    members: dict[Place, Member]


class LocalMember:
    def __init__(self, place: Place, parent_folder: str | None) -> None:
        self._place = place
        self._child = Child("worker", FOLLOWER_MODULE, Report, SINGLE_THREADED, parent_folder)

    def send(self, order: Order) -> None:
        self._child.channel.send(order)

    def receive(self) -> Any:
        try:
            return self._child.receive()
        except (InputError, EngineError) as error:
            # A broken link names both of its ends, and either may be at fault.
            is_named = f"from {self._place} to" in str(error)
            raise type(error)(f"{self._place}: " * (not is_named) + str(error)) from None

    def kill(self) -> None:
        self._child.process.kill()

    def close(self) -> None:
        self._child.close()


def place_locally(places: list[Place], parent_folder: str | None) -> Placement:
    return Placement(
        dict.fromkeys(places),
        {place: Seat(index, len(places)) for index, place in enumerate(places)},
        {place: LocalMember(place, parent_folder) for place in places[1:]},
    )
