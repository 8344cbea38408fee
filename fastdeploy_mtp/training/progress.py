"""The record that lets training resume, and the clock that it runs against."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.versioned import FileFormat


@dataclass
class Progress:
    base_fingerprint: str
    prompts_digest: str | None
    initial_head: str | None = None  # its fingerprint
    generation_seconds: float = 0.0
    training_seconds: float = 0.0
    chats_begun: int = 0
    steps: int = 0
    trained_tokens: int = 0
    tapped_layers: tuple[int, ...] = ()

    def save(self, folder: Path) -> None:
        _FORMAT.write(folder / "progress.json", self)


_FORMAT = FileFormat("fastdeploy-mtp-training-state", 2, Progress, "train-mtp")


def resume(folder: Path, fresh: Progress) -> Progress:
    """The saved progress if there is any, which must be for the same model and prompts."""
    path = folder / "progress.json"
    if not path.exists():
        fresh.save(folder)
        return fresh
    saved = _FORMAT.read(path)
    if saved.base_fingerprint != fresh.base_fingerprint:
        raise InputError(f"{folder} holds training for another model; choose another --output")
    if saved.prompts_digest != fresh.prompts_digest:
        raise InputError(f"{folder} holds training on other --prompts; choose another --output")
    if saved.initial_head != fresh.initial_head:
        raise InputError(f"{folder} holds training with another --init; choose another --output")
    return saved


class Stopwatch:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        before, self._last = self._last, time.monotonic()
        return self._last - before


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into an event, so that a step can end and be saved."""
    interrupted = threading.Event()

    def note(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if interrupted.is_set():
        raise KeyboardInterrupt


def time_bar(phase: str, seconds: float) -> tqdm:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"
    return tqdm(desc=phase, total=seconds, bar_format=layout, mininterval=1, miniters=0)


def show(bar: tqdm, seconds: float, note: str) -> None:
    bar.set_postfix_str(note, refresh=False)
    bar.n = min(seconds, bar.total)
    bar.update(0)
