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


def map_file(file: BinaryIO, size: int) -> np.ndarray | None:
    """Its first bytes. The file must not shrink before replace_with_copy() has been called."""
    array = untouched_memory(size)
    return array if native.load().fdmtp_map_file(array.ctypes.data, size, file.fileno()) else None


def replace_with_copy(mapped: np.ndarray) -> None:
    """Makes it like any other memory here. If there is no room for that, it stays the file's."""
    native.load().fdmtp_replace_with_copy(mapped.ctypes.data, len(mapped), _node_mask())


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
