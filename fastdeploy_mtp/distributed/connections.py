"""What one worker of a split model is connected to."""

import socket

from fastdeploy_mtp.backend import Rendezvous
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.links import Alarm, Links, encode
from fastdeploy_mtp.ipc.messages import WorkerId
from fastdeploy_mtp.ipc.stage_messages import Connect, LinkMessage

_LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))  # Paddle will listen on every interface.
        return probe.getsockname()[1]


class Connections:
    """A stage's first rank sends to the next stage's, and hands what it gets to its own peers."""

    def __init__(
        self,
        config: EngineConfig,
        worker: WorkerId,
        own_host: str | None,
        links: Links,
        alarm: Alarm,
        order: Connect,
    ) -> None:
        self.alarm, self.receive = alarm, links.receive
        self.num_stages = config.pipeline_parallel_size
        self.links_stages = order.next_stage is not None
        self._to_next = links.connect(order.next_stage) if order.next_stage else None
        self._to_peers = [links.connect(address) for address in order.peers]
        hosts = own_host or _LOOPBACK, order.first_host or _LOOPBACK
        self.rendezvous = Rendezvous(
            worker.rank, config.tensor_parallel_size, *hosts, order.first_port
        )

    def send_on(self, message: LinkMessage) -> None:
        if self._to_next:
            self._to_next(encode(message))

    def tell_peers(self, message: LinkMessage) -> None:
        data = encode(message) if self._to_peers else b""
        for send in self._to_peers:
            send(data)
