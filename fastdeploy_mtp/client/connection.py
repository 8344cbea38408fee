"""A front end's line to an engine process, which it restarts if told to. Any thread may use it."""

import dataclasses
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from fastdeploy_mtp.client.kv_stats import ClipWatch
from fastdeploy_mtp.client.open_requests import Listener, OpenRequests
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import EngineError, KilledError
from fastdeploy_mtp.ipc.messages import (
    Abort,
    Admission,
    Delta,
    Failure,
    Inspect,
    Pause,
    Progress,
    Ready,
    Request,
    Start,
    Stats,
    Submit,
)
from fastdeploy_mtp.ipc.process import SINGLE_THREADED, Child

_TICK_SECONDS = 0.2
_RESTARTS_REMEMBERED_SECONDS = 3600

logger = logging.getLogger("fastdeploy_mtp")


@dataclasses.dataclass(frozen=True)
class Recovery:
    max_restarts: int = 0
    step_timeout: float = math.inf
    restart_timeout: float = math.inf


class Connection:
    def __init__(
        self,
        config: EngineConfig,
        recovery: Recovery,
        while_starting: Callable[[], object] = lambda: None,
        expects_arrivals: bool = False,
    ) -> None:
        started = time.monotonic()
        self._engine = _launch(Start(config, expects_arrivals))
        try:
            while_starting()
            self.ready: Ready = self._engine.receive()
        except BaseException:
            self._engine.close()
            raise
        self.request_ids = itertools.count()
        self.stats = Stats()  # as of the last step
        self.restarts = 0
        # A new engine must fit what the old one had promised.
        config = dataclasses.replace(config, num_gpu_blocks_override=self.ready.num_blocks)
        self._start = Start(config, expects_arrivals)
        self._recovery = recovery
        self._longest_start = 60 + 5 * (time.monotonic() - started)
        self._restart_times: list[float] = []
        self._failed_starts = 0
        self._failure: str | None = None  # It will never run again.
        self._outage: str | None = None  # It is being restarted.
        self._outage_deadline = math.inf
        self._stepping: list[int] = []
        self._requests = OpenRequests(1 + self.ready.max_drafts)
        # Reentrant: collecting a dropped stream aborts it, and can happen anywhere.
        self._lock = threading.RLock()
        self._clip_watch = ClipWatch()
        self._inspect_lock = threading.Lock()
        self._inspected: queue.SimpleQueue[Stats | None] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._supervise, name="engine reader", daemon=True)
        self._reader.start()

    @property
    def num_open(self) -> int:
        return len(self._requests)

    @property
    def image_bytes(self) -> int:
        """Of the open requests."""
        with self._lock:
            return self._requests.image_bytes

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        """`listener` runs on the reading thread, so it must not block."""
        with self._lock:
            self.check_accepting()
            self._send(self._requests.add(requests, listener))

    def abort(self, request_ids: Iterable[int]) -> None:
        with self._lock:
            if (live := self._requests.remove(request_ids)) and not self._outage:
                self._engine.channel.send(Abort(live))

    def pause(self, request_ids: Iterable[int], is_paused: bool) -> None:
        """A restart forgets it. A request on trial is never paused, as all others wait for it."""
        with self._lock:
            if not self._requests.is_holding:
                self._engine.channel.send(Pause(list(request_ids), is_paused))

    def inspect(self, *, reset_caches: bool = False) -> Stats:
        """Waits for the step under way."""
        with self._inspect_lock:
            with self._lock:
                self.check_healthy()
                answers: queue.SimpleQueue[Stats | None] = queue.SimpleQueue()
                self._inspected = answers
                self._engine.channel.send(Inspect(reset_caches))
            if stats := answers.get():
                return stats
            raise EngineError(self._failure or self._outage)

    def close(self, reason: str = "the engine was closed") -> None:
        with self._lock:
            self._failure = self._failure or reason
        self._engine.stop()
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def check_healthy(self) -> None:
        if self._failure:
            raise EngineError(self._failure)
        if self._outage:
            raise EngineError(f"{self._outage}; the engine is restarting")

    def check_accepting(self) -> None:
        """Requests may wait for a restart, until that is overdue."""
        if self._failure or time.monotonic() > self._outage_deadline:
            self.check_healthy()

    def _send(self, admissions: list[Admission]) -> None:
        if admissions:
            self._engine.channel.send(Submit.of(admissions))

    def _supervise(self) -> None:
        while not self._failure:
            try:
                if self._outage:
                    self._restart()
                self._read()
            except Exception as error:  # Whatever it is, open requests must hear of it.
                self._note_crash(str(error), isinstance(error, KilledError))
            self._engine.close()
        with self._lock:
            self._requests.fail_all(self._failure)

    def _read(self) -> None:
        # Counted in waits, so that time during which this process was suspended does not count.
        silent_seconds = 0.0
        while silent_seconds < self._recovery.step_timeout:
            if self._engine.poll(_TICK_SECONDS):
                silent_seconds = 0.0
                self._dispatch(self._engine.receive())
            elif self._requests or self._stepping:
                silent_seconds += _TICK_SECONDS
        raise EngineError(f"a step took more than {self._recovery.step_timeout:g} s")

    def _dispatch(self, message: Progress | Stats) -> None:
        if isinstance(message, Stats):
            self._inspected.put(message)
            return
        self.stats, self._stepping = message.stats, message.stepping
        self._clip_watch.update(message.stats.clipping)
        with self._lock:
            for delta in message.deltas:
                self._requests.deliver(delta)
            self._send(self._requests.resume())

    def _note_crash(self, reason: str, was_killed: bool) -> None:
        recovery = self._recovery
        with self._lock:
            self._inspected.put(None)
            self.stats, self._clip_watch = Stats(), ClipWatch()
            if self._failure:
                return
            now = time.monotonic()
            recent = [at for at in self._restart_times if now - at < _RESTARTS_REMEMBERED_SECONDS]
            if len(recent) >= recovery.max_restarts:
                self._failure = reason + f", after {len(recent)} restarts" * bool(recent)
                if recovery != Recovery():
                    logger.error("Not restarting the engine: %s.", self._failure)
                self._requests.fail_all(self._failure)
                return
            self.restarts += 1
            self._restart_times = [*recent, now]
            self._failed_starts = self._failed_starts + 1 if self._outage else 0
            logger.error("Restart %d of %d: %s.", len(recent) + 1, recovery.max_restarts, reason)
            deadline = now + recovery.restart_timeout
            self._outage, self._outage_deadline = reason, min(deadline, self._outage_deadline)
            if (culprit := self._requests.note_crash(self._stepping, was_killed)) is not None:
                failure = Failure(f"the engine failed twice or more at this request: {reason}")
                self._requests.deliver(Delta(culprit, [], None, 0, [], 0, "error", error=failure))
            self._stepping = []

    def _restart(self) -> None:
        # What made a start fail, such as a lack of memory, may take a while to pass.
        start_at = time.monotonic() + min(30, 2**self._failed_starts - 1)
        while time.monotonic() < start_at and not self._failure:
            time.sleep(_TICK_SECONDS)
            self._fail_overdue_requests()
        with self._lock:
            if self._failure:
                raise EngineError(self._failure)
            self._engine = _launch(self._start)
        while not self._engine.poll(_TICK_SECONDS):
            self._fail_overdue_requests()
            if time.monotonic() > start_at + self._longest_start:
                raise EngineError(f"a start took more than {self._longest_start:.0f} s")
        self._engine.receive()
        with self._lock:
            self._outage, self._outage_deadline = None, math.inf
            self._send(self._requests.resume())
        logger.info("The engine is running again.")

    def _fail_overdue_requests(self) -> None:
        if time.monotonic() > self._outage_deadline:
            seconds = self._recovery.restart_timeout
            with self._lock:
                self._requests.fail_all(
                    f"{self._outage}, and the engine did not restart within {seconds:g} s"
                )


def _launch(start: Start) -> Child:
    engine = Child("engine", "fastdeploy_mtp.engine", Ready | Progress | Stats, SINGLE_THREADED)
    engine.channel.send(start)
    return engine
