"""Workers on a Ray cluster. Each is a child of an actor, which relays orders and reports.

Hidden states and secret keys never pass through Ray. When the driver's process ends, Ray ends its
actors, and their children follow.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.distributed.local_processes import LocalHandle
from fastdeploy_mtp.distributed.placement import Placement, WorkerHandle
from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.host import Seat
from fastdeploy_mtp.ipc.links import Alarm
from fastdeploy_mtp.ipc.messages import WorkerId
from fastdeploy_mtp.ipc.stage_messages import Order, Report

_JOINING_SECONDS, _PLACING_SECONDS, _STARTING_SECONDS = 30, 20, 60
_SLIVER = 0.001  # of a node's own resource, which pins a bundle to it


class _Site(NamedTuple):
    host: str
    cards: dict[str, str]  # the variables through which Ray has given the actor a card


class _Relay:
    def locate(self) -> _Site:
        names = [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]
        cards = {name: os.environ[name] for name in names if ray.get_gpu_ids()}
        return _Site(ray.util.get_node_ip_address(), cards)

    def start(self, worker: WorkerId) -> None:
        self._handle = LocalHandle(worker, None)

    def send(self, order: Order) -> None:
        self._handle.send(order)

    def receive(self) -> Report:
        try:
            return self._handle.receive()
        except (InputError, EngineError):
            self._handle.close()
            raise


class _RayHandle:
    def __init__(self, worker: WorkerId, host: str, actor: Any) -> None:
        self._worker, self._host, self._actor = worker, host, actor
        self._call(actor.start, worker)

    def send(self, order: Order) -> None:
        self._call(self._actor.send, order)

    def receive(self) -> Report:
        return self._call(self._actor.receive)

    def kill(self) -> None:
        ray.kill(self._actor)

    def close(self) -> None:
        """Ray clears up."""

    def _call(self, method: Any, *arguments: object) -> Any:
        with _explained(str(self._worker), self._host):
            return ray.get(method.remote(*arguments))


@contextlib.contextmanager
def _explained(who: str, host: str) -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        kind = InputError if isinstance(error.cause, InputError) else EngineError
        raise kind(f"on {host}, {error.cause}") from None
    except RayError as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise EngineError(
            f"Ray lost {who} on {host}: {lines[-1].strip() if lines else ''}"
        ) from None


def place_on_ray(config: EngineConfig, workers: list[WorkerId], alarm: Alarm) -> Placement:
    """The driver stays on this node, where the placement group holds its share."""
    _join_cluster(alarm)
    has_cards = _uses_cards(config)
    need = {"CPU": config.num_threads or 1} | ({"GPU": 1} if has_cards else {})
    per_bundle = _workers_per_bundle(config, need)
    group = _reserve(need, per_bundle, len(workers) // per_bundle)
    relay: Any = ray.remote(_Relay)
    actors = [
        relay.options(
            num_cpus=need["CPU"],
            num_gpus=need.get("GPU", 0),
            max_concurrency=2,  # One call is always waiting for a report.
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index // per_bundle),
        ).remote()
        for index in range(len(workers))
    ]
    with _explained("a starting worker", "one of its nodes"):
        sites = ray.get([actor.locate.remote() for actor in actors], timeout=_STARTING_SECONDS)
    os.environ.update(sites[0].cards)
    hosts = [site.host for site in sites]
    seats = [
        Seat(0 if has_cards else hosts[:index].count(host), hosts.count(host))
        for index, host in enumerate(hosts)
    ]
    handles: dict[WorkerId, WorkerHandle] = {
        worker: _RayHandle(worker, host, actor)
        for worker, host, actor in list(zip(workers, hosts, actors, strict=True))[1:]
    }
    return Placement(
        dict(zip(workers, hosts, strict=True)), dict(zip(workers, seats, strict=True)), handles
    )


def _join_cluster(alarm: Alarm) -> None:
    # Ray itself would go on calling a cluster that is down for many minutes.
    address = os.environ.get("RAY_ADDRESS", "the address that it last had")
    silence = EngineError(f"Ray did not answer within {_JOINING_SECONDS} s at {address}")
    timer = threading.Timer(_JOINING_SECONDS, alarm.sound, [silence])
    timer.start()
    try:
        ray.init("auto", logging_level=logging.ERROR, ignore_reinit_error=True)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"could not join Ray, of whose cluster this machine must be a node: {error}"
        ) from None
    finally:
        timer.cancel()


def _uses_cards(config: EngineConfig) -> bool:
    """All workers run on what this node has."""
    own_id = ray.get_runtime_context().get_node_id()
    [resources] = [node["Resources"] for node in ray.nodes() if node["NodeID"] == own_id]
    return "GPU" in resources and config.backend != "cpu" and not config.cpu_isa


def _workers_per_bundle(config: EngineConfig, need: dict[str, int]) -> int:
    """A stage's ranks talk twice in every layer, so they share a node if the nodes allow it."""
    ranks = config.tensor_parallel_size
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    stages = sum(min(node.get(name, 0) // (ranks * need[name]) for name in need) for node in nodes)
    return ranks if 1 < config.pipeline_parallel_size <= stages else 1


def _reserve(need: dict[str, int], per_bundle: int, count: int) -> Any:
    host = ray.util.get_node_ip_address()
    bundle = {name: float(amount * per_bundle) for name, amount in need.items()}
    bundles = [bundle | {f"node:{host}": _SLIVER}] + [bundle] * (count - 1)
    group = ray.util.placement_group(bundles, "SPREAD")
    if not group.wait(_PLACING_SECONDS):
        ray.util.remove_placement_group(group)
        free = ray.available_resources()
        each = " and ".join(f"{amount} {name}" for name, amount in need.items())
        raise EngineError(
            f"Ray could not place {count * per_bundle} workers with {each} each, the first on "
            f"{host}. Free in the cluster: {', '.join(f'{free.get(n, 0):g} {n}' for n in need)}"
        )
    return group
