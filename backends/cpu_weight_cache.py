"""Keeps quantised matrices on disk, so that a later start only has to read them.

A file is a checksum and then one packed matrix. One that is missing, cut short or damaged is simply
made again, so files need no locks and no syncing, and anyone may delete them at any time.
"""

import functools
import logging
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import xxhash

from fastdeploy_mtp import native
from fastdeploy_mtp.errors import InputError

from .lru_folder import LruFolder

FOLDER_VARIABLE, SIZE_VARIABLE = "FD_WEIGHT_CACHE", "FD_WEIGHT_CACHE_GB"
_FORMAT_VERSION = 1
_SUFFIX = ".packed"  # No other file in the folder is ever deleted.
_DEFAULT_GB = 32
_CHUNK_BYTES = 1 << 20  # It is still in the processor's cache when it is hashed.
_CHECKSUM_BYTES = 8
# Writing waits until loading seems over, so that neither it nor the first token is held up.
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


def _checksum(path: Path, chunk_digests: list[bytes]) -> bytes:
    """It covers the name, so that no matrix can stand in for another of its size."""
    return xxhash.xxh3_64_digest(path.name.encode() + b"".join(chunk_digests))


class WeightCache:
    def __init__(self, folder: Path, most_bytes: int, threads: int) -> None:
        self.folder, self._threads = folder, threads
        self.files = LruFolder(folder, f"v*-*{_SUFFIX}", most_bytes)
        self._readers, self._writer = ThreadPoolExecutor(threads), ThreadPoolExecutor(1)
        self._last_use, self._has_warned = 0.0, False

    def path_of(self, key: bytes) -> Path:
        name = xxhash.xxh3_128_hexdigest(_kernels_digest() + key)
        return self.folder / f"v{_FORMAT_VERSION}-{name}{_SUFFIX}"

    def read(self, path: Path, memory: np.ndarray) -> bool:
        """After a failure, `memory` may hold anything."""
        self.files.use(path)
        self._last_use = time.monotonic()

        def read_share(starts: np.ndarray) -> list[bytes]:
            digests = []
            for start in starts.tolist():
                chunk = memory[start : start + _CHUNK_BYTES].data
                os.preadv(file.fileno(), [chunk], _CHECKSUM_BYTES + start)
                digests.append(xxhash.xxh3_64_digest(chunk))
            return digests

        try:
            with path.open("rb", buffering=0) as file:
                shares = np.array_split(np.arange(0, len(memory), _CHUNK_BYTES), self._threads)
                reads = [self._readers.submit(read_share, each) for each in shares if len(each)]
                wait(reads)  # even if one fails, since the others still write to the memory
                digests = [digest for each in reads for digest in each.result()]
                return file.read(_CHECKSUM_BYTES) == _checksum(path, digests)
        except OSError:
            return False

    def write_later(self, path: Path, memory: np.ndarray) -> None:
        self._last_use = time.monotonic()
        self._writer.submit(self._write, path, memory)

    def wait_until_written(self) -> None:
        self._writer.submit(lambda: None).result()

    def _write(self, path: Path, memory: np.ndarray) -> None:
        while (rest := self._last_use + _QUIET_SECONDS - time.monotonic()) > 0:
            time.sleep(rest)
        try:
            self.files.make_room(_CHECKSUM_BYTES + len(memory))
            starts = range(0, len(memory), _CHUNK_BYTES)
            digests = [xxhash.xxh3_64_digest(memory[at : at + _CHUNK_BYTES].data) for at in starts]
            with path.open("wb") as file:
                file.write(_checksum(path, digests))
                file.write(memory.data)
        except OSError as error:
            if not self._has_warned:
                logger.warning(
                    f"Not all weights were cached in {self.folder}, so the next start will be "
                    f"slower: {error.strerror or error}. {FOLDER_VARIABLE} moves the cache, and "
                    f"{SIZE_VARIABLE} sets its size, or with 0 turns it off."
                )
            self._has_warned = True
