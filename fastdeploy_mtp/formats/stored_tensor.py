"""Where a tensor lies in its file. It is mapped only while someone holds its array."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from fastdeploy_mtp.backend.blocks import BadScaleError, BlockQuantized, Piece
from fastdeploy_mtp.errors import InputError

_STRIP_COLUMNS = 64
_Kind = TypeVar("_Kind", bound="StoredTensor")
# By their names in safetensors.
DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}
FLOATS = ("BF16", "F16", "F32")


class BlockFormat(NamedTuple):
    """Matrices can be stacked into one if theirs are equal."""

    layout: str
    order: bytes = b""  # stands for the order of the inputs, unless that is the plain one


@dataclass(frozen=True, eq=False)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: str
    whole_shape: tuple[int, ...]
    is_column_major: bool = False
    rows: np.ndarray | None = None  # of a tensor that holds several projections

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole_shape if self.rows is None else (len(self.rows), *self.whole_shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        """Whether read() makes floats out of codes."""
        return False

    @property
    def was_quantized(self) -> bool:
        """In the checkpoint, before any adapter changed it."""
        return self.is_quantized

    @property
    def block_format(self) -> BlockFormat | None:
        """None unless the back ends can run its codes."""
        return None

    @property
    def _is_plain_floats(self) -> bool:
        """Whether the file holds the values themselves. Every subclass computes its own."""
        return type(self) is StoredTensor and self.dtype in FLOATS

    def origin(self) -> bytes | None:
        """Changes whenever the file does. None unless the values come straight from one file.

        Hashing all of them would take as long as loading them. So this has their first bytes, and
        the time of the file's last change, which no program can set back.
        """
        if not self._is_plain_floats:
            return None
        with self.path.open("rb", buffering=0) as file:
            status, sample = os.fstat(file.fileno()), os.pread(file.fileno(), 4096, self.offset)
        place = self.offset, self.dtype, self.whole_shape, self.is_column_major
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        rows = b"" if self.rows is None else self.rows.tobytes()
        return repr((place, version)).encode() + sample + rows

    def packed(self) -> BlockQuantized:
        """The codes of a tensor that has a block format."""
        raise NotImplementedError

    @contextlib.contextmanager
    def naming_bad_scales(self) -> Iterator[None]:
        try:
            yield
        except BadScaleError:
            raise InputError(
                f"{self} has a scale that is NaN or infinite. The file is damaged"
            ) from None

    def with_rows(self: _Kind, rows: np.ndarray) -> _Kind:
        """Picks among the rows that it has now."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def transposed(self) -> "StoredTensor":
        shape = self.whole_shape[::-1]
        return replace(self, whole_shape=shape, is_column_major=not self.is_column_major)

    def unstacked(self) -> list["StoredTensor"]:
        """The parts along its first axis, such as one matrix for each expert."""
        count, *shape = self.whole_shape
        part_bytes = math.prod(shape) * DTYPES[self.dtype].itemsize
        offsets = range(self.offset, self.offset + count * part_bytes, part_bytes)
        return [replace(self, offset=offset, whole_shape=tuple(shape)) for offset in offsets]

    def in_place(self) -> Piece:
        """A matrix, without the copy that picking its rows would make."""
        if not self._is_plain_floats or self.rows is None or self.is_column_major:
            return Piece.whole(self.read())
        return Piece(replace(self, rows=None).read(), self.rows)

    def read(self, most_rows: int | None = None) -> np.ndarray:
        if self.dtype not in DTYPES or not self.size:
            raise InputError(f"{self} is {self.dtype} {list(self.shape)}, which cannot be read")
        # Copy-on-write, since Paddle takes no read-only array.
        flat = np.memmap(
            self.path, DTYPES[self.dtype], "c", self.offset, math.prod(self.whole_shape)
        )
        whole = np.asarray(flat).reshape(
            self.whole_shape, order="F" if self.is_column_major else "C"
        )
        rows = slice(most_rows) if self.rows is None else self.rows[:most_rows]
        if self.is_column_major and whole.ndim == 2:
            return _copy_by_strips(whole, rows)
        return whole[rows] if whole.ndim else whole


def _copy_by_strips(columns: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
    """Makes it row-major. NumPy's own copy would miss the processor's cache at every element."""
    bits = columns.view(f"u{columns.itemsize}")
    copy = np.empty((len(bits[rows, 0]), bits.shape[1]), bits.dtype)
    for start in range(0, bits.shape[1], _STRIP_COLUMNS):
        strip = slice(start, start + _STRIP_COLUMNS)
        copy[:, strip] = bits[rows, strip]
    return copy.view(columns.dtype)


def list_safetensors(path: Path) -> Iterator[StoredTensor]:
    try:
        # The library checks the header, but keeps every page that it reads mapped.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing, cut short or not safetensors: {error}") from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        offset = start + entry["data_offsets"][0]
        yield StoredTensor(name, path, offset, entry["dtype"], tuple(entry["shape"]))
