"""The process of each worker but the driver. It runs its layers on the batches that reach it."""

import dataclasses
import gc
import time
import warnings
from pathlib import Path

from fastdeploy_mtp import host
from fastdeploy_mtp.backend import Backend, graphs_of
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.connections import Connections, free_port
from fastdeploy_mtp.distributed.head_ranks import HeadPeer
from fastdeploy_mtp.distributed.identity import identify
from fastdeploy_mtp.distributed.stage import Stage
from fastdeploy_mtp.distributed.tensor_parallel import create_rank_backend
from fastdeploy_mtp.ipc.links import Alarm, Links
from fastdeploy_mtp.ipc.messages import Clipping, Moves
from fastdeploy_mtp.ipc.process import Channel, abandon, run_child
from fastdeploy_mtp.ipc.stage_messages import (
    Allocated,
    ClippingReport,
    HeadPass,
    Join,
    Joined,
    Loaded,
    Order,
    Pass,
    Prepared,
    WarmedUp,
)
from fastdeploy_mtp.loader.hub import hub_name
from fastdeploy_mtp.loader.model_loader import ModelLoader
from fastdeploy_mtp.loader.plan import LoadPlan

_REPORT_SECONDS = 0.5


class ClippingReporter:
    """Tells the driver now and then how much has been clipped."""

    def __init__(self, backend: Backend, driver: Channel) -> None:
        self._backend, self._driver = backend, driver
        self._told, self._due = Clipping(), float("inf")

    def start(self) -> None:
        self._backend.reset_clipping()
        self._due = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) > self._due:
            self._due = now + _REPORT_SECONDS
            if (clipping := self._backend.clipping()) != self._told:
                self._driver.send(ClippingReport(clipping))
                self._told = clipping


def as_seen_here(config: EngineConfig) -> EngineConfig:
    """On another machine, what the driver has downloaded goes by its name again."""

    def find(path: str) -> str:
        return path if Path(path).exists() else hub_name(Path(path)) or path

    speculative = config.speculative_config
    speculative = dataclasses.replace(
        speculative, model=speculative.model and find(speculative.model)
    )
    base = config.base_model and find(config.base_model)
    return dataclasses.replace(
        config,
        model=find(config.model),
        base_model=base,
        tokenizer=None,
        speculative_config=speculative,
    )


def serve(driver: Channel) -> None:
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.
    join: Join = driver.receive()
    config, host.seat = as_seen_here(join.config), host.Seat(join.device, join.workers_on_host)
    alarm = Alarm(lambda error: abandon(driver, error))
    links = Links(join.worker, join.host, driver.folder, config.link_timeout, alarm)
    driver.send(Joined(links.listen(join.sender_key), free_port()))
    connections = Connections(config, join.worker, join.host, links, alarm, driver.receive())

    plan = LoadPlan(config)
    backend, ranks = create_rank_backend(config, connections)
    plan.adopt_defaults(backend)
    loader = ModelLoader(plan, backend, join.worker, ranks)
    driver.send(Prepared(identify(plan, backend) if join.host else None))
    driver.receive()
    if ranks:
        ranks.join()
    loader.load()
    driver.send(Loaded(backend.weight_bytes))
    driver.receive()
    driver.send(loader.kv_capacity())
    loader.allocate_caches(driver.receive().pools)
    stage = Stage(backend, loader.stack, plan.limits, connections, plan.probe_at(join.worker))
    head = HeadPeer(backend, loader.head_layer) if loader.head_layer else None
    host.return_freed_memory()
    gc.freeze()
    if graphs := graphs_of(backend):  # The driver's warm-up checks the same kinds of graph.
        graphs.end_warm_up()
    driver.send(Allocated())
    run_passes(connections, stage, head, ClippingReporter(backend, driver))


def run_passes(
    connections: Connections, stage: Stage, head: HeadPeer | None, report_clipping: ClippingReporter
) -> None:
    while True:
        message, size = connections.receive(on_idle=report_clipping)
        if isinstance(message, Pass):
            message.sent_bytes += size
            (stage.pass_on if connections.links_stages else stage.compute)(message)
        elif isinstance(message, Moves):
            stage.move_kv(message)
        elif isinstance(message, HeadPass):
            assert head
            head.compute(message)
        else:
            if isinstance(message, WarmedUp):
                report_clipping.start()
                connections.tell_peers(message)
            connections.send_on(message)
        report_clipping()


if __name__ == "__main__":
    run_child(Order, serve)
