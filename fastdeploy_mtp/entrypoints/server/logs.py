"""The server's log: timestamped lines of text or JSON. A slow reader never holds the server up."""

import contextlib
import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from datetime import datetime

_MOST_UNWRITTEN = 10_000  # Beyond these, lines are dropped.
_LAST_WORDS_SECONDS = 1


class _Formatter(logging.Formatter):
    """A record may have `fields`, a dict."""

    def __init__(self, is_json: bool) -> None:
        super().__init__()
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat("T", "milliseconds")
        message, fields = super().format(record), getattr(record, "fields", {})
        if self._is_json:
            return json.dumps(
                {"time": time, "level": record.levelname, "message": message} | fields
            )
        pairs = (f"{name}={value}" for name, value in fields.items())
        return " ".join([time, record.levelname, message, *pairs])


class _BackgroundHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_MOST_UNWRITTEN)
        self._writer = threading.Thread(target=self._write, name="log writer", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._put(self.format(record) + "\n")

    def close(self) -> None:
        self._put("")
        self._writer.join(_LAST_WORDS_SECONDS)
        super().close()

    def _put(self, line: str) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def _write(self) -> None:
        # Not through sys.stderr, whose lock a blocked write would hold when Python exits.
        for line in iter(self._lines.get, ""):
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), line.encode(errors="backslashreplace"))


@contextlib.contextmanager
def server_log(level: str, log_format: str) -> Iterator[None]:
    (handler := _BackgroundHandler()).setFormatter(_Formatter(log_format == "json"))
    ours = logging.getLevelName(level.upper().replace("TRACE", "DEBUG"))
    for name, least in [("fastdeploy_mtp", ours), ("uvicorn", max(ours, logging.WARNING))]:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(least)
    with contextlib.closing(handler):
        yield
