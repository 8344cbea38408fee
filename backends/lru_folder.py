"""Keeps a folder of cached files within a size, by deleting those that were used longest ago."""

import contextlib
import math
import os
import shutil
import time
from pathlib import Path

_FREE_BYTES_KEPT = 10 * 10**9
_SECONDS_PER_LISTING = 1  # Other processes may be writing too.


class LruFolder:
    """What any process has used since this began is kept, or workers would evict each other's."""

    def __init__(self, folder: Path, pattern: str, most_bytes: int) -> None:
        self.in_use: set[Path] = set()
        self._folder, self._pattern, self._most_bytes = folder, pattern, most_bytes
        self._began, self._listed_at = time.time(), -math.inf
        self._used = 0
        self._evictable: list[tuple[float, int, Path]] = []  # the oldest last

    def use(self, path: Path) -> None:
        self.in_use.add(path)
        with contextlib.suppress(OSError):  # It may be missing, or read-only.
            os.utime(path)

    def make_room(self, size: int) -> None:
        """Raises OSError, and deletes nothing, if there cannot be enough."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if time.monotonic() > self._listed_at + _SECONDS_PER_LISTING:
            self._list()
        on_disk = size + _FREE_BYTES_KEPT - shutil.disk_usage(self._folder).free
        lacking = max(on_disk, self._used + size - self._most_bytes)
        if lacking > 0 and lacking > sum(each for _, each, _ in self._evictable):
            raise OSError(
                f"less than {_FREE_BYTES_KEPT / 1e9:g} GB of the disk would stay free"
                if lacking == on_disk
                else f"they need more than {self._most_bytes / 1e9:g} GB"
            )
        while lacking > 0:
            _, freed, path = self._evictable.pop()
            path.unlink(missing_ok=True)
            self._used, lacking = self._used - freed, lacking - freed
        self._used += size

    def _list(self) -> None:
        self._used, self._evictable, self._listed_at = 0, [], time.monotonic()
        for path in self._folder.glob(self._pattern):
            with contextlib.suppress(FileNotFoundError):
                self._used += (status := path.stat()).st_size
                if status.st_mtime <= self._began and path not in self.in_use:
                    self._evictable.append((status.st_mtime, status.st_size, path))
        self._evictable.sort(reverse=True)
