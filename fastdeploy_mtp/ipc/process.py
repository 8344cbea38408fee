"""Child processes, each joined to its parent by a private pair of sockets."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import msgspec
import zmq

from fastdeploy_mtp.errors import EngineError, InputError, KilledError
from fastdeploy_mtp.ipc.messages import Failure, Message

# The kernels bring their own threads; idle ones from these libraries would only spin against them.
SINGLE_THREADED = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_MAX_SOCKET_FOLDER_BYTES = 50  # a socket's whole path must fit about 100 bytes
_EXIT_SECONDS = 5
_LAST_WORDS_MS = 200


class Channel:
    """Typed messages both ways. One thread may receive while any others send."""

    def __init__(self, folder: str, incoming: Any, *, is_parent: bool) -> None:
        self.folder = folder
        self._context = zmq.Context()
        self._sender = self._context.socket(zmq.PUSH)
        self.receiver = self._context.socket(zmq.PULL)
        names = ("down", "up") if is_parent else ("up", "down")
        self.peer_endpoint = f"ipc://{folder}/{names[0]}"
        for socket, name in zip((self._sender, self.receiver), names, strict=True):
            socket.hwm = 0
            socket.linger = 0
            # A connecting sender queues messages instead of blocking when its peer is absent.
            socket.reconnect_ivl = 10
            attach = socket.connect if socket is self._sender else socket.bind
            attach(f"ipc://{folder}/{name}")
        # Reentrant: collecting a dropped stream sends its abort, and can happen during a send.
        self._send_lock = threading.RLock()
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: Message) -> None:
        with self._send_lock:
            if not self._sender.closed:
                self._sender.send(msgspec.msgpack.encode(message))

    def receive(self) -> Any:
        return self._decoder.decode(self.receiver.recv())

    def has_message(self) -> bool:
        return bool(self.receiver.getsockopt(zmq.EVENTS))

    def close(self, linger_ms: int = 0) -> None:
        with self._send_lock:
            self._context.destroy(linger_ms)


class Child:
    """Runs `python -m module`, whose main calls run_child().

    A child's child is given the `parent_folder`. It then shares that folder and the process group,
    so that both can be cleared away even if they have stopped responding.
    """

    def __init__(
        self,
        role: str,
        module: str,
        incoming: Any,
        environment: Mapping[str, str] | None = None,
        parent_folder: str | None = None,
    ) -> None:
        self._role = role
        self._leads_group = parent_folder is None
        self._folder = socket_folder(parent_folder)
        self.channel = Channel(self._folder, incoming | Failure, is_parent=True)
        # Each side sees the other die as the end of a pipe.
        self.exit_fd, held_by_child = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, self._folder],
            stdin=subprocess.PIPE,
            pass_fds=[held_by_child],
            env={**os.environ, **(environment or {}), "PYTHONPATH": import_path()},
            cwd=self._folder,  # so that the user's files cannot shadow a module
            start_new_session=self._leads_group,  # Ctrl-C is the parent's to handle
        )
        os.close(held_by_child)
        self._poller = zmq.Poller()
        self._poller.register(self.channel.receiver, zmq.POLLIN)
        self._poller.register(self.exit_fd, zmq.POLLIN)

    def poll(self, seconds: float) -> bool:
        """Whether receive() would now end without waiting."""
        return bool(self._poller.poll(round(1000 * seconds)))

    def receive(self) -> Any:
        """The next message. Raises if the child fails or dies, so no wait is endless."""
        receiver = self.channel.receiver
        if receiver not in dict(self._poller.poll()) and not receiver.poll(_LAST_WORDS_MS):
            code = self.process.wait()
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            # A child that is asked to stop exits with 0.
            kind = KilledError if -code in (signal.SIGKILL, signal.SIGTERM, 0) else EngineError
            raise kind(f"the {self._role} process {cause}")
        message = self.channel.receive()
        if isinstance(message, Failure):
            raise message.exception()
        return message

    def stop(self) -> None:
        """Ends the process, which wakes a thread that is waiting in receive()."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def close(self) -> None:
        assert self.process.stdin is not None
        if self.process.stdin.closed:
            return
        self.stop()
        if self._leads_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.stdin.close()
        self.channel.close()
        os.close(self.exit_fd)
        shutil.rmtree(self._folder, ignore_errors=True)


def socket_folder(within: str | None) -> str:
    short_enough = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER_BYTES
    return tempfile.mkdtemp(prefix="fdmtp-", dir=within or (None if short_enough else "/tmp"))


def import_path() -> str:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(os.path.abspath(entry) for entry in entries if entry)


def _exit_with_parent(folder: str, parent: int) -> NoReturn:
    # A fork of the parent may hold the pipe open, so the parent's id is watched too.
    while not select.select([sys.stdin], [], [], 1)[0] and os.getppid() == parent:
        pass
    shutil.rmtree(folder, ignore_errors=True)
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)


def abandon(channel: Channel, error: Exception) -> NoReturn:
    """Ends a child from any thread, whatever its main one is stuck in."""
    channel.send(Failure.of(error))
    time.sleep(_LAST_WORDS_MS / 1000)
    os._exit(1)


def run_child(incoming: Any, serve: Callable[[Channel], None]) -> None:
    """The main function of a Child. Whatever ends `serve` is reported to the parent."""
    folder = sys.argv[1]
    threading.Thread(target=_exit_with_parent, args=(folder, os.getppid()), daemon=True).start()
    channel = Channel(folder, incoming, is_parent=False)
    try:
        serve(channel)
    except (InputError, EngineError) as error:
        channel.send(Failure.of(error))
    except Exception as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        channel.send(Failure(f"{type(error).__name__}: {error}"))
    channel.close(linger_ms=1000 * _EXIT_SECONDS)
