"""Keeps quantised matrices on disk, so that a later start only has to read them.

A file is a stack of packed matrices and then a checksum. One that is missing, cut short or damaged
is simply made again, so files need no locks and no syncing, and anyone may delete them at any time.

A start maps the files, since filling fresh memory takes several times as long. They are copied
afterwards, as the system may evict a file's pages, and seldom makes them huge.
"""

import contextlib
import functools
import logging
import math
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from fastdeploy_mtp import native
from fastdeploy_mtp.errors import InputError

from .cpu_memory import Arenas, map_file, replace_with_copy, unmap_file
from .lru_folder import LruFolder

FOLDER_VARIABLE, SIZE_VARIABLE = "FD_WEIGHT_CACHE", "FD_WEIGHT_CACHE_GB"
_FORMAT_VERSION = 2
_SUFFIX = ".packed"  # No other file in the folder is ever deleted.
_DEFAULT_GB = 32
_CHUNK_BYTES = 4 << 20  # that one thread hashes
_CHECKSUM_BYTES = 8
_ARENA_BYTES = 256 << 20  # Each is copied in one piece.
# Writing and copying wait until loading seems over, so as not to hold up the first token.
_QUIET_SECONDS = 3.0

logger = logging.getLogger("fastdeploy_mtp")


def open_weight_cache(threads: int) -> "WeightCache | None":
    text = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GB)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise InputError(f"{SIZE_VARIABLE} must be a number of gigabytes, or 0, not {text!r}")
    named = os.path.expanduser(os.environ.get(FOLDER_VARIABLE, ""))
    if named and not os.path.isabs(named):  # Workers run in folders of their own.
        raise InputError(
            f"{FOLDER_VARIABLE} must be an absolute path, not {named!r}. "
            f"{SIZE_VARIABLE}=0 turns the weight cache off"
        )
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(named or f"{caches}/fastdeploy-mtp/weights")
    is_usable = gigabytes > 0 and folder.is_absolute()
    return WeightCache(folder, round(gigabytes * 1e9), threads) if is_usable else None


@functools.cache
def _kernels_digest() -> bytes:
    """Another build may pack differently."""
    return xxhash.xxh3_128_digest(native.LIBRARY.read_bytes())


def _checksum(path: Path, memory: np.ndarray, map_over: Callable[..., Iterable[bytes]]) -> bytes:
    """It covers the name, so that no matrix can stand in for another of its size."""
    chunks = (memory[at : at + _CHUNK_BYTES].data for at in range(0, len(memory), _CHUNK_BYTES))
    digests = map_over(xxhash.xxh3_64_digest, chunks)
    return xxhash.xxh3_64_digest(path.name.encode() + b"".join(digests))


class _Mapped(NamedTuple):
    path: Path
    memory: np.ndarray
    checksum: bytes


class WeightCache:
    def __init__(self, folder: Path, most_bytes: int, threads: int) -> None:
        self.folder = folder
        self.files = LruFolder(folder, f"v*-*{_SUFFIX}", most_bytes)
        self._readers, self._background = ThreadPoolExecutor(threads), ThreadPoolExecutor(1)
        self._last_use, self._has_warned = 0.0, False
        self._arenas, self._to_copy = Arenas(_ARENA_BYTES, mmap.PAGESIZE), deque[_Mapped]()
        self.bytes_read = self._copied_bytes = 0

    @property
    def bytes_to_copy(self) -> int:
        """Memory that the system still counts as available."""
        return self.bytes_read - self._copied_bytes

    def path_of(self, key: bytes) -> Path:
        name = xxhash.xxh3_128_hexdigest(_kernels_digest() + key)
        return self.folder / f"v{_FORMAT_VERSION}-{name}{_SUFFIX}"

    def read(self, path: Path, size: int) -> np.ndarray | None:
        self.files.use(path)
        self._last_use = time.monotonic()
        try:
            with path.open("rb", buffering=0) as file:
                checksum = os.pread(file.fileno(), _CHECKSUM_BYTES, size)
                # Touching a mapping beyond its file's end would kill the process.
                if not checksum or not map_file(memory := self._arenas.take(size), file):
                    return None
        except OSError:
            return None
        if checksum != _checksum(path, memory, self._readers.map):
            unmap_file(memory)
            return None
        self.bytes_read += size
        self._to_copy.append(_Mapped(path, memory, checksum))
        self._background.submit(self._copy_an_arena)
        return memory

    def write_later(self, path: Path, memory: np.ndarray) -> None:
        self._last_use = time.monotonic()
        self._background.submit(self._write, path, memory)

    def wait_until_idle(self) -> None:
        self._background.submit(lambda: None).result()

    def _wait_for_quiet(self) -> None:
        while (rest := self._last_use + _QUIET_SECONDS - time.monotonic()) > 0:
            time.sleep(rest)

    def _copy_an_arena(self) -> None:
        if not self._to_copy:
            return
        self._wait_for_quiet()
        run = [self._to_copy.popleft()]
        while self._to_copy and self._to_copy[0].memory.base is run[0].memory.base:
            run.append(self._to_copy.popleft())
        if not replace_with_copy(run[0].memory, run[-1].memory):
            logger.warning(f"Memory is short, so weights are still read from {self.folder}.")
            return
        for path, memory, checksum in run:
            if checksum != _checksum(path, memory, map):
                # Every later answer would be wrong. A restart makes the file again.
                logger.error(f"{path} was overwritten while in use, so this process must end.")
                os._exit(1)
            self._copied_bytes += len(memory)

    def _write(self, path: Path, memory: np.ndarray) -> None:
        self._wait_for_quiet()
        try:
            self.files.make_room(len(memory) + _CHECKSUM_BYTES)
            path.unlink(missing_ok=True)  # Another process may have it mapped.
            with contextlib.suppress(FileExistsError), path.open("xb") as file:
                file.write(memory.data)
                file.write(_checksum(path, memory, map))
        except OSError as error:
            if not self._has_warned:
                logger.warning(
                    f"Not all weights were cached in {self.folder}, so the next start will be "
                    f"slower: {error.strerror or error}. {FOLDER_VARIABLE} moves the cache, and "
                    f"{SIZE_VARIABLE} sets its size, or with 0 turns it off."
                )
            self._has_warned = True
