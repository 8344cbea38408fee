"""A front end's line to an engine process. It speaks token ids, and any thread may use it."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Sequence

from fastdeploy_mtp.client.kv_stats import ClipWatch
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.ipc.messages import (
    Abort,
    Delta,
    Deltas,
    Inspect,
    Ready,
    Request,
    Start,
    Stats,
    Submit,
)
from fastdeploy_mtp.ipc.process import Child

Listener = Callable[[Delta | EngineError], None]

# The kernels bring their own threads; idle ones from these libraries would only spin against them.
_SINGLE_THREADED = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Connection:
    def __init__(self, config: EngineConfig) -> None:
        self._engine = Child(
            "engine", "fastdeploy_mtp.engine", Ready | Deltas | Stats, _SINGLE_THREADED
        )
        try:
            self._engine.channel.send(Start(config))
            self.ready: Ready = self._engine.receive()
        except BaseException:
            self._engine.close()
            raise
        self.failure: str | None = None
        self.request_ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._lock = threading.Lock()  # orders new listeners against a failure
        self._clip_watch = ClipWatch()
        self._inspect_lock = threading.Lock()
        self._stats: queue.SimpleQueue[Stats | None] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="engine reader", daemon=True)
        self._reader.start()

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        """`listener` runs on the reading thread, so it must not block."""
        with self._lock:
            self.check_alive()
            self._listeners.update((request.request_id, listener) for request in requests)
        self._engine.channel.send(Submit(list(requests)))

    def abort(self, request_ids: Iterable[int]) -> None:
        if live := [each for each in request_ids if self._listeners.pop(each, None)]:
            self._engine.channel.send(Abort(live))

    def inspect(self, *, reset_caches: bool = False) -> Stats:
        with self._inspect_lock:
            self.check_alive()
            self._engine.channel.send(Inspect(reset_caches))
            if stats := self._stats.get():
                return stats
            raise EngineError(self.failure)

    def close(self) -> None:
        self.failure = self.failure or "the engine was closed"
        self._engine.stop()
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def check_alive(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    def _read(self) -> None:
        try:
            while True:
                self._dispatch(self._engine.receive())
        except (EngineError, InputError) as error:
            with self._lock:
                self.failure = self.failure or str(error)
                listeners, self._listeners = self._listeners, {}
            self._stats.put(None)
            for listener in set(listeners.values()):
                listener(EngineError(self.failure))
        finally:
            self._engine.close()

    def _dispatch(self, message: Deltas | Stats) -> None:
        if isinstance(message, Stats):
            self._stats.put(message)
            return
        self._clip_watch.update(message.clipping)
        for delta in message.deltas:
            find = self._listeners.pop if delta.finish_reason else self._listeners.get
            if listener := find(delta.request_id, None):
                listener(delta)
