"""Workers as processes on this machine."""

from typing import Any

from fastdeploy_mtp.distributed.placement import Placement
from fastdeploy_mtp.errors import EngineError, InputError, LinkError
from fastdeploy_mtp.host import Seat
from fastdeploy_mtp.ipc.messages import WorkerId
from fastdeploy_mtp.ipc.process import SINGLE_THREADED, Child
from fastdeploy_mtp.ipc.stage_messages import Order, Report

REMOTE_WORKER_MODULE = "fastdeploy_mtp.distributed.remote_worker"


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
