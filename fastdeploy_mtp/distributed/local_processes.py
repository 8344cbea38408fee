"""Workers as processes on this machine."""

from typing import Any, NamedTuple, Protocol

from fastdeploy_mtp.errors import EngineError, InputError, LinkError
from fastdeploy_mtp.host import Seat
from fastdeploy_mtp.ipc.process import SINGLE_THREADED, Child
from fastdeploy_mtp.ipc.stage_messages import Order, Report, WorkerId

REMOTE_WORKER_MODULE = "fastdeploy_mtp.distributed.remote_worker"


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


class LocalHandle:
    def __init__(self, worker: WorkerId, parent_folder: str | None) -> None:
        self._worker = worker
        self._child = Child("worker", REMOTE_WORKER_MODULE, Report, SINGLE_THREADED, parent_folder)

    def send(self, order: Order) -> None:
        self._child.channel.send(order)

    def receive(self) -> Any:
        try:
            return self._child.receive()
        except LinkError:
            raise  # It names both ends, and either may be at fault.
        except (InputError, EngineError) as error:
            raise type(error)(f"{self._worker}: {error}") from None

    def kill(self) -> None:
        self._child.process.kill()

    def close(self) -> None:
        self._child.close()


def place_locally(workers: list[WorkerId], parent_folder: str | None) -> Placement:
    return Placement(
        dict.fromkeys(workers),
        {worker: Seat(index, len(workers)) for index, worker in enumerate(workers)},
        {worker: LocalHandle(worker, parent_folder) for worker in workers[1:]},
    )
