"""One-way links between workers, which notice when they break.

Over TCP they use CURVE. Each worker makes its own key pair, and admits one sender's public key.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

from fastdeploy_mtp.errors import EngineError, LinkError
from fastdeploy_mtp.ipc.messages import WorkerId
from fastdeploy_mtp.ipc.stage_messages import Address, LinkMessage

_TICK_MS = 100
_HEARTBEATS_PER_TIMEOUT = 4
_LEAST_OPENING_MS = 15_000  # Keys are checked in Python, which an import can hold up.
# A link also breaks when a process dies, and its parent can say more about that.
_BETTER_REASON_SECONDS = 0.5


class Alarm:
    """Holds the first loss that any thread has noticed."""

    def __init__(self, on_loss: Callable[[Exception], object] = lambda error: None) -> None:
        self._on_loss = on_loss
        self._error: Exception | None = None
        self._lock, self._is_set = threading.Lock(), threading.Event()

    def sound(self, error: Exception) -> None:
        with self._lock:
            if not self._error:
                self._error = error
                self._on_loss(error)
                self._is_set.set()

    def sound_unless_explained(self, error: Exception) -> None:
        self._is_set.wait(_BETTER_REASON_SECONDS)
        self.sound(error)

    def disarm(self) -> None:
        self._on_loss = lambda error: None
        self.sound(EngineError("the workers were stopped"))

    def check(self) -> None:
        if self._is_set.is_set() and self._error:
            raise self._error


def _encode_array(array: np.ndarray) -> tuple[str, tuple[int, ...], memoryview]:
    return array.dtype.str, array.shape, np.ascontiguousarray(array).reshape(-1).data


def _decode_array(_: type, encoded: Any) -> np.ndarray:
    dtype, shape, data = encoded
    return np.frombuffer(data, dtype).reshape(shape)


encode = msgspec.msgpack.Encoder(enc_hook=_encode_array).encode
_decode = msgspec.msgpack.Decoder(LinkMessage, dec_hook=_decode_array).decode


class _OneSender:
    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


class Links:
    """One worker's inbox and its ways to other inboxes. They are for one thread."""

    def __init__(
        self, worker: WorkerId, host: str | None, folder: str, timeout: float, alarm: Alarm
    ) -> None:
        """Without a `host`, the inbox is a socket file in the private `folder`."""
        self.public_key, self._secret_key = zmq.curve_keypair()
        self._worker, self._host, self._folder = worker, host, folder
        self._timeout_ms, self._alarm = round(1000 * timeout), alarm
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._inbox = self._socket(zmq.PULL)
        self._inbox.rcvtimeo = _TICK_MS
        self._authenticator: ThreadAuthenticator | None = None
        self._outgoing: list[zmq.Socket] = []
        self._watchers: list[threading.Thread] = []
        self._closing = threading.Event()

    def _socket(self, kind: int) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.hwm = 0
        if self._host:
            socket.ipv6 = ":" in self._host
            socket.curve_publickey, socket.curve_secretkey = self.public_key, self._secret_key
        return socket

    def listen(self, sender_key: bytes) -> Address:
        if self._host:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback("*", _OneSender(sender_key))
            self._inbox.curve_server = True
            host = f"[{self._host}]" if ":" in self._host else self._host
            self._inbox.bind(f"tcp://{host}:*")
        else:
            self._inbox.bind(f"ipc://{os.path.join(self._folder, 'in')}")
        return Address(self._worker, self._inbox.get_string(zmq.LAST_ENDPOINT), self.public_key)

    def connect(self, address: Address) -> Callable[[bytes], object]:
        """Returns a function that sends there, and never waits."""
        # Heartbeats have a connection of their own, where no large message can hold them up.
        # ZMQ's own thread answers them, so neither can a long pass.
        data, pulse = self._socket(zmq.PUSH), self._socket(zmq.PUSH)
        pulse.heartbeat_ivl = interval = self._timeout_ms // _HEARTBEATS_PER_TIMEOUT
        pulse.heartbeat_timeout = self._timeout_ms - interval
        for socket in (data, pulse):
            self._open(socket, address)
        return data.send

    def _open(self, socket: zmq.Socket, address: Address) -> None:
        self._outgoing.append(socket)
        if self._host:
            socket.curve_serverkey = address.public_key
        events = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        socket.connect(address.endpoint)
        link = f"the link from {self._worker} to {address.worker}"
        link += f" at {address.endpoint}" * bool(self._host)
        if not events.poll(max(self._timeout_ms, _LEAST_OPENING_MS)) or (
            recv_monitor_message(events)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED
        ):
            raise LinkError(f"{link} could not be opened")
        watcher = threading.Thread(target=self._watch, args=(events, link), daemon=True)
        self._watchers.append(watcher)
        watcher.start()

    def _watch(self, events: zmq.Socket, link: str) -> None:
        while not self._closing.is_set():
            if events.poll(_TICK_MS):
                self._alarm.sound_unless_explained(LinkError(f"{link} was lost"))
                return

    def receive(self, on_idle: Callable[[], None] = lambda: None) -> tuple[LinkMessage, int]:
        """The next message and its size. Raises once the alarm has sounded."""
        while True:
            try:
                data = self._inbox.recv()
            except zmq.Again:
                self._alarm.check()
                on_idle()
            else:
                return _decode(data), len(data)

    def close(self) -> None:
        self._closing.set()
        for watcher in self._watchers:
            watcher.join()
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy()
