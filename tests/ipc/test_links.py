"""Links over TCP admit one sender, hide what they carry, and notice when they are cut."""

import contextlib
import select
import socket
import threading
import time

import msgspec
import pytest
import zmq

from fastdeploy_mtp.errors import EngineError
from fastdeploy_mtp.ipc.links import Alarm, Links, encode
from fastdeploy_mtp.ipc.messages import WorkerId
from fastdeploy_mtp.ipc.stage_messages import Ping


@pytest.fixture
def links():
    with contextlib.ExitStack() as stack:

        def make(stage, alarm=None):
            made = Links(WorkerId(stage), "127.0.0.1", "unused", 1, alarm or Alarm())
            return stack.enter_context(contextlib.closing(made))

        yield make


class Tap:
    """Sits on a link's two connections, and keeps what it forwards."""

    def __init__(self, address):
        self.seen, self.is_cut = b"", False
        self._server = socket.create_server(("127.0.0.1", 0))
        endpoint = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        self.address = msgspec.structs.replace(address, endpoint=endpoint)
        self._far = "127.0.0.1", int(address.endpoint.rpartition(":")[2])
        for _ in range(2):
            threading.Thread(target=self._forward, daemon=True).start()

    def _forward(self):
        with self._server.accept()[0] as near, socket.create_connection(self._far) as far:
            while not self.is_cut:
                for source in select.select([near, far], [], [], 0.05)[0]:
                    data = source.recv(1 << 16)
                    self.seen += data
                    (far if source is near else near).sendall(data)
            time.sleep(5)


def test_only_the_named_sender_gets_in(links):
    receiver, sender, stranger = links(1), links(0), links(2)
    address = receiver.listen(sender.public_key)
    with pytest.raises(EngineError, match="could not be opened"):
        stranger.connect(address)
    with zmq.Context() as context, context.socket(zmq.PUSH) as keyless:
        keyless.linger = 0
        keyless.connect(address.endpoint)
        keyless.send(encode(Ping(b"keyless")))
        time.sleep(0.2)
        sender.connect(address)(encode(Ping(b"named")))
        assert receiver.receive()[0] == Ping(b"named")


def test_the_wire_shows_nothing_and_a_silent_one_sounds_the_alarm(links):
    losses = []
    receiver, sender = links(1), links(0, Alarm(losses.append))
    tap = Tap(receiver.listen(sender.public_key))
    send = sender.connect(tap.address)
    send(encode(Ping(b"hidden state" * 100)))
    assert receiver.receive()[0].filler.startswith(b"hidden")
    assert len(tap.seen) > 1200 and b"hidden" not in tap.seen
    time.sleep(1.6)
    assert not losses  # An idle link is not a silent one.

    tap.is_cut, started = True, time.monotonic()
    send(encode(Ping(bytes(32 << 20))))  # It will stick, and must not stop the heartbeats.
    with pytest.raises(
        EngineError, match=r"the link from stage 0 to stage 1 at tcp://\S+ was lost"
    ):
        sender.receive()
    assert time.monotonic() - started < 3 and len(losses) == 1
