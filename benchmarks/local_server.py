"""A server on a free port, for the length of a benchmark."""

import contextlib
import re
import subprocess
import sys
import threading
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def local_server(model: str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "fastdeploy_mtp", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if url := re.search(r"Serving on (\S+)", line):
                    threading.Thread(target=process.stderr.read, daemon=True).start()
                    yield url[1], psutil.Process(process.pid)
                    return
            raise RuntimeError(f"the server did not start: {line}")
        finally:
            process.terminate()
