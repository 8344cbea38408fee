"""Device buffers, and the queue between the host and the device.

Writes and launches wait until a result is read. Then one copy takes all the writes to the device,
the launches run, and one copy brings back all the small results. A result can also be asked for
now and read later, which lets the host go on while the device works.
"""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from .device import Device, Framework

_MAILBOX_BYTES = 4 << 20
_STAGING_BYTES = 8 * _MAILBOX_BYTES
_SMALL_BYTES = 128 << 10  # More is copied on its own.
_SEGMENT_BYTES = 3 * 8
_BYTES_PER_THREAD = 16  # as in custom_ops/cuda/step_ops.h


class DeviceBuffer:
    def __init__(self, link: "Link", shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.size = self.shape[0] * self.row_bytes
        self.memory = link.framework.allocate(self.size)
        self.address = self.memory.data_ptr()
        self.bound = 0
        """If this holds a count: the most that it can be."""
        self.host_copy: np.ndarray | None = None
        self._link = link

    def data_ptr(self) -> int:
        return self.address

    def write(self, values: Sequence[Any] | np.ndarray) -> None:
        if self.shape == (1,) and self.dtype == np.int32 and len(values):
            self.bound = int(values[0])
        self._link.write(self, None, np.ascontiguousarray(values, self.dtype))

    def write_row(self, row: int, values: Sequence[int] | np.ndarray) -> None:
        self._link.write(self, row, np.ascontiguousarray(values, self.dtype))

    def read(self, rows: int) -> np.ndarray:
        size = min(rows * self.row_bytes, self.size)
        if self.size > _SMALL_BYTES:
            return self.typed(self._link.download(self.address, size))
        if self.host_copy is None:
            self._link.fetch(self)
        assert self.host_copy is not None
        return self.typed(self.host_copy[:size])

    def typed(self, data: np.ndarray) -> np.ndarray:
        return data.view(self.dtype).reshape(-1, *self.shape[1:])


class Link:
    def __init__(self, framework: Framework, device: Device) -> None:
        self.framework, self.device = framework, device
        # It has a part for what goes to the device, and then one for what comes back.
        self._mailbox = framework.allocate(2 * _MAILBOX_BYTES)
        self._mailbox_address = self._mailbox.data_ptr()
        # The device may not have copied an earlier message yet, so each goes after the last.
        self._staging, self._staged_bytes = device.pinned(_STAGING_BYTES), 0
        self._fetched = device.pinned(_MAILBOX_BYTES)
        self._unread = [device.pinned(_SMALL_BYTES) for _ in range(2)]
        self._writes: dict[DeviceBuffer, dict[int | None, bytes]] = {}
        self._write_bytes = 0
        self._launches: list[Callable[[], None]] = []
        self._in_use: set[DeviceBuffer] = set()
        self.checks_graphs = True
        # Whatever has been read once is likely to be read again, so it comes back unasked.
        self._ever_read: weakref.WeakSet[DeviceBuffer] = weakref.WeakSet()

    def enqueue(
        self,
        launch: Callable[[], None],
        uses: Collection[DeviceBuffer],
        changes: Collection[DeviceBuffer],
    ) -> None:
        self._launches.append(launch)
        self._in_use.update(uses)
        for buffer in changes:
            buffer.host_copy = None

    def write(self, buffer: DeviceBuffer, row: int | None, values: np.ndarray) -> None:
        offset = (row or 0) * buffer.row_bytes
        if offset + values.nbytes > buffer.size:
            raise IndexError(f"{values.shape} values do not fit a buffer of {buffer.shape}")
        buffer.host_copy = None
        if values.nbytes > _MAILBOX_BYTES:
            return self.upload(buffer.address + offset, values)
        if values.nbytes > _SMALL_BYTES:
            self.flush()
            return self._send(buffer.address + offset, values.tobytes())
        waiting = self._writes.get(buffer)
        overlaps = waiting and (row is None or row in waiting or None in waiting)
        if overlaps or buffer in self._in_use or self._write_bytes > _MAILBOX_BYTES // 2:
            self.flush()
        self._writes.setdefault(buffer, {})[row] = values.tobytes()
        self._write_bytes += values.nbytes + _SEGMENT_BYTES
        return None

    def upload(self, address: int, values: np.ndarray) -> None:
        self._copy_now(address, values.ctypes.data, values.nbytes)

    def download(self, address: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        self._copy_now(data.ctypes.data, address, size)
        return data

    def fetch(self, wanted: DeviceBuffer) -> None:
        self._ever_read.add(wanted)
        others = [each for each in self._ever_read if each.host_copy is None and each is not wanted]
        self.flush([wanted, *others[: _MAILBOX_BYTES // _SMALL_BYTES - 1]])

    def read_later(
        self, wanted: Sequence[tuple[DeviceBuffer, int]]
    ) -> Callable[[], list[np.ndarray]]:
        self.flush()
        self._unread.reverse()
        sizes = [rows * buffer.row_bytes for buffer, rows in wanted]
        if sum(sizes) > len(self._unread[0]):
            self._synchronize()
            self._unread[0] = self.device.pinned(2 * sum(sizes))
        parts, start = [], 0
        for (buffer, _), size in zip(wanted, sizes, strict=True):
            parts.append((buffer, part := self._unread[0][start : start + size]))
            self.device.copy(part.ctypes.data, buffer.address, size)
            start += size
        wait = self.device.mark()

        def read() -> list[np.ndarray]:
            wait()
            return [buffer.typed(part.copy()) for buffer, part in parts]

        return read

    def flush(self, fetched: Sequence[DeviceBuffer] = ()) -> None:
        """Starts all that waits, and ends once the `fetched` buffers have their host copies."""
        writes, launches = self._writes, self._launches
        self._writes, self._launches, self._in_use, self._write_bytes = {}, [], set(), 0
        mailbox = self._mailbox_address
        parts = [
            (buffer.address + (row or 0) * buffer.row_bytes, data)
            for buffer, rows in writes.items()
            for row, data in rows.items()
        ]
        segments, end = [], _SEGMENT_BYTES * (len(parts) + len(fetched))
        for address, data in parts:
            segments.append((address, mailbox + end, len(data)))
            end += len(data)
        end = _MAILBOX_BYTES
        for buffer in fetched:
            segments.append((mailbox + end, buffer.address, buffer.size))
            end += buffer.size

        if segments:
            self._send(
                mailbox,
                np.array(segments, np.int64).tobytes() + b"".join(data for _, data in parts),
            )
        self._copy_segments(segments, 0, len(parts))
        for launch in launches:
            launch()
        if not fetched:
            return
        self._copy_segments(segments, len(parts), len(segments))
        returned = mailbox + _MAILBOX_BYTES
        self.device.copy(self._fetched.ctypes.data, returned, end - _MAILBOX_BYTES)
        self._synchronize()
        for buffer, (address, _, size) in zip(fetched, segments[len(parts) :], strict=True):
            buffer.host_copy = self._fetched[address - returned :][:size].copy()

    def _send(self, address: int, message: bytes) -> None:
        if self._staged_bytes + len(message) > _STAGING_BYTES:
            self._synchronize()
        staged = self._staging[self._staged_bytes : self._staged_bytes + len(message)]
        staged[:] = np.frombuffer(message, np.uint8)
        self.device.copy(address, staged.ctypes.data, len(message))
        self._staged_bytes += len(message) + -len(message) % 64

    def _copy_segments(self, segments: list[tuple[int, int, int]], first: int, end: int) -> None:
        if longest := max((size for _, _, size in segments[first:end]), default=0):
            each = -(-longest // _BYTES_PER_THREAD)
            self.framework.run_op(
                "copy_segments", each * (end - first), [self._mailbox, first, each]
            )

    def _copy_now(self, destination: int, source: int, size: int) -> None:
        self.flush()
        self.device.copy(destination, source, size)
        self._synchronize()

    def _synchronize(self) -> None:
        self.device.synchronize()
        self._staged_bytes = 0
