"""llama.cpp and its fork, which share their programs and most flags."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benchmarks.peers.turns import Run, Sample
from fastdeploy_mtp.entrypoints.bench.http_client import Endpoint
from fastdeploy_mtp.errors import InputError

BENCH, SERVER = "llama-batched-bench", "llama-server"
_START_SECONDS = 120
# Our weights are on huge pages, and this puts what a peer allocates there too.
_ENVIRONMENT = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass(frozen=True)
class Build:
    name: str
    folder: Path
    threads: int
    scratch: Path  # where it may leave its logs

    def bench(self, gguf: Path, flags: str, prompt: int, steps: int, streams: int = 1) -> Run:
        """The model's passes alone, with no sampling or text. A short run warms up one stream."""
        context = streams * (prompt + steps + 16)
        prompts = f"{min(prompt, 16)},{prompt}" if streams == 1 else str(prompt)
        sizes = f"-c {context} -npp {prompts} -ntg {steps} -npl {streams}"
        command = self._command(BENCH, gguf, f"{sizes} {flags}")
        with self._start(command, subprocess.PIPE) as process:
            said = process.communicate()[0]
        rows = [line.split("|")[1:-1] for line in said.splitlines() if line.count("|") == 11]
        if process.returncode or len(rows) != 3 + (streams == 1):  # with a heading and a rule
            raise RuntimeError(f"{' '.join(command)} failed:\n{said[-1000:]}")
        prefill, decode = (float(rows[-1][column]) for column in (4, 6))
        return Run(Sample(streams * prompt, prefill), Sample(streams * steps, decode))

    @contextlib.contextmanager
    def serve(self, gguf: Path, flags: str) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = self._command(SERVER, gguf, f"--host 127.0.0.1 --port {port} {flags}")
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            self._start(command, log) as process,
        ):
            try:
                url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
                while not _answers(url):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()[-1000:]}")
                    time.sleep(0.1)
                yield url
            finally:
                process.kill()

    def _command(self, program: str, gguf: Path, flags: str) -> list[str]:
        threads = f"-t {self.threads} -tb {self.threads}"
        words = f"-m {gguf.name} {threads} {flags}".split()
        with_paths = (str(gguf.parent / each) if each.endswith(".gguf") else each for each in words)
        return [str(self.folder / program), *with_paths]

    def _start(self, command: list[str], output: int | IO[str]) -> subprocess.Popen[str]:
        return subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            errors="replace",
            cwd=self.scratch,
            env=_ENVIRONMENT,
        )


def _answers(url: str) -> bool:
    try:
        return bool(Endpoint(url, None, _START_SECONDS).first_model())
    except InputError:
        return False
