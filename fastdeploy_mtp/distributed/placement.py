"""Where the workers are, and how the driver reaches them, on this machine or through Ray."""

from typing import NamedTuple, Protocol

from fastdeploy_mtp.host import Seat
from fastdeploy_mtp.ipc.messages import WorkerId
from fastdeploy_mtp.ipc.stage_messages import Order, Report


class WorkerHandle(Protocol):
    """The driver's handle on a worker."""

    def send(self, order: Order) -> None: ...

    def receive(self) -> Report:
        """Raises if the worker fails or dies."""

    def kill(self) -> None:
        """Wakes a thread that is waiting in receive()."""

    def close(self) -> None: ...


class Placement(NamedTuple):
    """Where the workers are. The driver has a host and a seat, but no handle."""

    hosts: dict[WorkerId, str | None]
    seats: dict[WorkerId, Seat]
    handles: dict[WorkerId, WorkerHandle]
