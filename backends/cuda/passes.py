"""Recorded passes, replayed as CUDA graphs over buckets of row counts."""

import contextlib
import functools
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fastdeploy_mtp.errors import EngineError

from .link import DeviceBuffer, Link

_logger = logging.getLogger("fastdeploy_mtp")


class Launch(NamedTuple):
    start: Callable[[int], None]  # takes a bound on the rows
    row_count: DeviceBuffer
    uses: Sequence[DeviceBuffer]
    changes: Sequence[DeviceBuffer]
    most_rows: int
    # A cache, and a buffer of the slots in it that running the launch twice would spoil.
    moves_into: tuple[DeviceBuffer, DeviceBuffer] | None = None
    is_collective: bool = False  # Every rank must run it, and equally often.


def bucket_of(rows: int) -> int:
    """1, 4, 16, 64 and then every power of two, as the products' tiles have it."""
    bucket = 1
    while bucket < rows:
        bucket *= 4 if bucket < 64 else 2
    return bucket


def buckets_up_to(rows: int) -> list[int]:
    return sorted({bucket_of(each) for each in (rows, *(1 << n for n in range(rows.bit_length())))})


class RecordedPass:
    """All graphs are made at once, so that no request waits for the compiler.

    During the warm-up, a graph's first run is checked against eager launches on the same input.
    """

    def __init__(self, link: Link, launches: Sequence[Launch]) -> None:
        self._link, self._launches = link, launches
        self._uses = {buffer for launch in launches for buffer in launch.uses}
        self._changes = {buffer for launch in launches for buffer in launch.changes}
        counts = {launch.row_count for launch in launches}
        self._given_counts, self._derived_counts = counts - self._changes, counts & self._changes
        self._graphs: dict[int, Callable[[], None]] = {}
        self._checked: set[tuple[int, ...]] = set()
        self._is_collective = any(launch.is_collective for launch in launches)
        most = max((launch.most_rows for launch in launches), default=1)
        with self._no_rows():
            for bucket in buckets_up_to(most):
                self._capture(bucket)

    def __call__(self) -> None:
        rows = max((count.bound for count in self._given_counts), default=0)
        for count in self._derived_counts:
            count.bound = rows
        bucket = bucket_of(rows)
        # A run says nothing about the launches that had no rows in it.
        case = bucket, *(count.bound > 0 for count in self._given_counts)
        may_check = self._link.checks_graphs and not self._is_collective
        if may_check and bucket in self._graphs and case not in self._checked:
            self._checked.add(case)
            self._check(bucket)
        else:
            self._enqueue(self._graphs.get(bucket) or functools.partial(self._run_eagerly, bucket))
        if self._is_collective:
            self._link.flush()  # The others wait for this rank, which may never read a result.

    def _enqueue(self, launch: Callable[[], None]) -> None:
        self._link.enqueue(launch, self._uses, self._changes)

    def _run_eagerly(self, bucket: int, is_alone: bool = False) -> None:
        for launch in self._launches:
            if not (is_alone and launch.is_collective):
                launch.start(min(bucket, launch.most_rows))

    @contextlib.contextmanager
    def _no_rows(self) -> Iterator[None]:
        bounds = {count: count.bound for count in self._given_counts}
        for count in bounds:
            count.write([0])
        self._link.flush()
        yield
        for count, bound in bounds.items():
            count.write([bound])

    def _capture(self, bucket: int) -> None:
        run = functools.partial(self._run_eagerly, bucket)
        try:
            self._graphs[bucket] = self._link.device.capture(run, lambda: run(is_alone=True))
        except EngineError as error:
            _logger.warning("No CUDA graph for %d rows, which will be slower: %s", bucket, error)

    def _check(self, bucket: int) -> None:
        """Leaves the eager run's results."""
        link, spans = self._link, self._changed_spans()

        def outcome(launch: Callable[[], None]) -> list[int]:
            self._enqueue(launch)
            return [zlib.crc32(link.download(*span).data) for span in spans]

        before = [link.download(*span) for span in spans]
        replayed = outcome(self._graphs[bucket])
        for (address, _), data in zip(spans, before, strict=True):
            link.upload(address, data)
        expected = outcome(functools.partial(self._run_eagerly, bucket))
        if replayed != expected:
            del self._graphs[bucket]
            _logger.warning(
                "The CUDA graph for %d rows differs from an eager run, so it will not be used.",
                bucket,
            )

    def _changed_spans(self) -> list[tuple[int, int]]:
        """(address, size). New K and V are left out: they show in attention's output."""
        rows: dict[DeviceBuffer, int] = {}
        for launch in self._launches:
            rows |= {
                each: max(rows.get(each, 1), launch.row_count.bound) for each in launch.changes
            }
        spans = [(each.address, min(n * each.row_bytes, each.size)) for each, n in rows.items()]
        for launch in self._launches:
            if launch.moves_into:
                cache, slots = launch.moves_into
                moved = set(slots.read(launch.row_count.bound).tolist())
                spans += [(cache.address + at * cache.row_bytes, cache.row_bytes) for at in moved]
        return spans
