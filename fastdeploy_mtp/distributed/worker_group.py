"""The driver's side of starting the other workers, connecting them and watching over them."""

import contextlib
import queue
import shutil
import threading
from collections.abc import Callable, Mapping
from typing import Any

from fastdeploy_mtp import host
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.connections import Connections, free_port
from fastdeploy_mtp.distributed.identity import compare_identities
from fastdeploy_mtp.distributed.local_processes import place_locally
from fastdeploy_mtp.distributed.placement import Placement, WorkerHandle
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.links import Alarm, Links
from fastdeploy_mtp.ipc.messages import DRIVER, Clipping, WorkerId
from fastdeploy_mtp.ipc.process import socket_folder
from fastdeploy_mtp.ipc.stage_messages import (
    ClippingReport,
    Connect,
    Identity,
    Join,
    Joined,
    Load,
    Order,
    Report,
)

_TICK_SECONDS = 0.1


class WorkerGroup:
    def __init__(
        self, config: EngineConfig, parent_folder: str | None = None, alarm: Alarm | None = None
    ) -> None:
        self.alarm = alarm or Alarm()
        self.hosts: dict[WorkerId, str | None] = {}
        self._config, self._parent_folder = config, parent_folder
        self._handles: dict[WorkerId, WorkerHandle] = {}
        self._clipping: dict[WorkerId, Clipping] = {}
        self._reports: dict[WorkerId, queue.SimpleQueue[Report]] = {}
        self._clean_up = contextlib.ExitStack()

    def start(self) -> Connections:
        config, later = self._config, self._clean_up.callback
        stages, ranks = config.pipeline_parallel_size, config.tensor_parallel_size
        workers = [WorkerId(stage, rank) for stage in range(stages) for rank in range(ranks)]
        self.hosts, seats, self._handles = _place_workers(
            config, workers, self._parent_folder, self.alarm
        )
        later(setattr, host, "seat", host.seat)
        host.seat = seats[DRIVER]
        for worker, handle in self._handles.items():
            self._clipping[worker], self._reports[worker] = Clipping(), queue.SimpleQueue()
            reader = threading.Thread(target=self._read, args=(worker,), daemon=True)
            reader.start()
            for undo in (handle.close, reader.join, handle.kill):
                later(undo)
        later(shutil.rmtree, folder := socket_folder(self._parent_folder))
        links = Links(DRIVER, self.hosts[DRIVER], folder, config.link_timeout, self.alarm)
        later(links.close)
        return self._connect(links, seats)

    def begin_loading(self, own_identity: Callable[[], Identity]) -> None:
        """Checks that all workers have found the same files, and then tells them to load."""
        for worker, prepared in self.reports().items():
            if prepared.identity:
                compare_identities(
                    own_identity(), prepared.identity, f"{worker} on {self.hosts[worker]}"
                )
        for handle in self._handles.values():
            handle.send(Load())

    def _connect(self, links: Links, seats: Mapping[WorkerId, host.Seat]) -> Connections:
        config, stages = self._config, self._config.pipeline_parallel_size
        # Each worker receives from an earlier one, and the driver from the last stage.
        keys, ports, addresses = {DRIVER: links.public_key}, {DRIVER: free_port()}, {}
        for worker, handle in self._handles.items():
            sender, seat = WorkerId(worker.stage - (worker.rank == 0)), seats[worker]
            handle.send(
                Join(config, worker, self.hosts[worker], seat.device, seat.workers, keys[sender])
            )
            joined: Joined = self._report(worker)
            keys[worker], ports[worker] = joined.address.public_key, joined.free_port
            addresses[worker] = joined.address
        if stages > 1:
            addresses[DRIVER] = links.listen(keys[WorkerId(stages - 1)])

        def order_for(worker: WorkerId) -> Connect:
            first = WorkerId(worker.stage)
            ranks = range(1, config.tensor_parallel_size) if worker == first else ()
            passes_on = worker == first and stages > 1
            return Connect(
                addresses[WorkerId((worker.stage + 1) % stages)] if passes_on else None,
                [addresses[WorkerId(worker.stage, rank)] for rank in ranks],
                self.hosts[first],
                ports[first],
            )

        for worker, handle in self._handles.items():
            handle.send(order_for(worker))
        return Connections(config, DRIVER, self.hosts[DRIVER], links, self.alarm, order_for(DRIVER))

    def ask(self, order: Order) -> dict[WorkerId, Any]:
        for handle in self._handles.values():
            handle.send(order)
        return self.reports()

    def reports(self) -> dict[WorkerId, Any]:
        return {worker: self._report(worker) for worker in self._handles}

    def clipping(self) -> Clipping:
        """The other workers', up to a second late."""
        return sum(self._clipping.values(), Clipping())

    def close(self) -> None:
        """For a driver whose process lives on. Otherwise the other workers end with it."""
        self.alarm.disarm()
        self._clean_up.close()

    def _report(self, worker: WorkerId) -> Any:
        while True:
            try:
                return self._reports[worker].get(timeout=_TICK_SECONDS)
            except queue.Empty:
                self.alarm.check()

    def _read(self, worker: WorkerId) -> None:
        try:
            while True:
                if isinstance(report := self._handles[worker].receive(), ClippingReport):
                    self._clipping[worker] = report.clipping
                else:
                    self._reports[worker].put(report)
        except Exception as error:  # Whatever it is, the driver must not wait for this worker.
            self.alarm.sound(error)


def _place_workers(
    config: EngineConfig, workers: list[WorkerId], parent_folder: str | None, alarm: Alarm
) -> Placement:
    if config.distributed_executor_backend == "mp":
        return place_locally(workers, parent_folder)
    try:
        from fastdeploy_mtp.distributed.ray_actors import place_on_ray
    except ImportError as error:
        raise InputError(
            f'Ray is not installed ({error}). In the source folder, run: pip install ".[ray]"'
        ) from None
    return place_on_ray(config, workers, alarm)
