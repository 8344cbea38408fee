"""The CPU back end's memory: on huge pages, and spread over the NUMA nodes."""

import contextlib
import functools
import mmap
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import paddle

from fastdeploy_mtp import host, native

_MOST_NODES = 64  # that the mask of fdmtp_interleave_pages holds


@functools.cache
def interleaved_nodes() -> list[int]:
    """Empty unless the threads may run on several nodes, and the user has chosen no policy."""
    nodes = [node for node in host.numa_nodes() if node < _MOST_NODES]
    return nodes if len(nodes) > 1 and native.load().fdmtp_has_default_memory_policy() else []


def _node_mask() -> int:
    return sum(1 << node for node in interleaved_nodes())


def untouched_memory(size: int) -> np.ndarray:
    """Zeros that take no memory until they are written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Streaming weights through small pages is limited by address translation.
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    # Any thread may take any part of a matrix, so each node should serve a share.
    if nodes := _node_mask():
        native.load().fdmtp_interleave_pages(array.ctypes.data, size, nodes)
    return array


class Arenas:
    """Hands out neighbouring pieces of memory, since many matrices are smaller than a huge page."""

    def __init__(self, arena_bytes: int, alignment: int) -> None:
        self._arena_bytes, self._alignment = arena_bytes, alignment
        self.rest = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if size > len(self.rest):
            self.rest = untouched_memory(max(size, self._arena_bytes))
        memory, self.rest = self.rest[:size], self.rest[size + -size % self._alignment :]
        return memory


def map_file(memory: np.ndarray, file: BinaryIO) -> bool:
    """`memory` must start a page. The file must not shrink before replace_with_copy()."""
    return native.load().fdmtp_map_file(memory.ctypes.data, len(memory), file.fileno())


def unmap_file(memory: np.ndarray) -> None:
    with open("/dev/zero", "rb") as zeros:
        map_file(memory, zeros)


def replace_with_copy(first: np.ndarray, last: np.ndarray) -> bool:
    """Turns a run of one arena's mapped pieces into memory like any other, if there is room."""
    size = last.ctypes.data + len(last) - first.ctypes.data
    return native.load().fdmtp_replace_with_copy(first.ctypes.data, size, _node_mask())


class SharedBuffer:
    """One piece of memory, seen as an array by Python and as a tensor by the ops."""

    __slots__ = ("array", "tensor")

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.tensor = paddle.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)

    def write(self, values: Sequence[Any] | np.ndarray) -> None:
        self.array[: len(values)] = values

    def write_row(self, row: int, values: Sequence[int] | np.ndarray) -> None:
        self.array[row, : len(values)] = values

    def read(self, rows: int) -> np.ndarray:
        return self.array[:rows]
