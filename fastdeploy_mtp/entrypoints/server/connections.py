"""Bounds the connections that have no request. uvicorn's settings cover only those that had one."""

import asyncio
import contextlib
import resource
from collections.abc import Iterator
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from fastdeploy_mtp.entrypoints.server.options import ServerOptions

# asyncio accepts this many at a time, a few times over, before any of them can be closed.
ACCEPTED_AT_ONCE = 32
_OTHER_FILES = 8 * ACCEPTED_AT_ONCE


def bounded_protocol(options: ServerOptions) -> type[asyncio.Protocol]:
    """For uvicorn's `http` setting."""
    most = min(options.max_connections, _raise_file_limit(options.max_connections + _OTHER_FILES))
    # Connections with no request under way, oldest first
    silent: dict[H11Protocol, asyncio.TimerHandle] = {}
    kept_alive: dict[H11Protocol, asyncio.TimerHandle] = {}

    class BoundedProtocol(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._wait(silent, options.header_timeout)
            if len(self.connections) > most:
                # The newest goes only if no other can: it has had no chance to speak.
                others: Iterator[Any] = (
                    c for c in (*_first(silent), *_first(kept_alive)) if c is not self
                )
                next(others, self)._drop()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self in kept_alive:  # Its next request begins.
                self._wait(silent, options.header_timeout)
            super().data_received(data)
            self._note_request()

        def on_response_complete(self) -> None:
            self._wait(kept_alive, options.timeout_keep_alive)
            super().on_response_complete()
            self._note_request()

        def _note_request(self) -> None:
            if self.cycle and not self.cycle.response_complete:
                self._stop_waiting()

        def _wait(self, among: dict[H11Protocol, asyncio.TimerHandle], seconds: float) -> None:
            self._stop_waiting()
            among[self] = self.loop.call_later(seconds, self._drop)

        def _stop_waiting(self) -> None:
            if timer := silent.pop(self, None) or kept_alive.pop(self, None):
                timer.cancel()

        def _drop(self) -> None:
            self._stop_waiting()
            self.connections.discard(self)
            self.transport.close()

    return BoundedProtocol


def _first(connections: dict[H11Protocol, Any]) -> list[H11Protocol]:
    return [next(iter(connections))] if connections else []


def _raise_file_limit(wanted: int) -> int:
    """Returns the connections that the limit then leaves room for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(files - _OTHER_FILES, files // 4)
