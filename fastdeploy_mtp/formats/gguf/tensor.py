"""Where a GGUF tensor lies in its file, and how it differs from what transformers holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastdeploy_mtp.backend.blocks import BLOCK_TYPES, BlockQuantized
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.stored_tensor import DTYPES, BlockFormat, StoredTensor

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class GgufTensor(StoredTensor):
    """`dtype` is the name of a ggml type. The `rows` of a vector are its elements."""

    input_order: np.ndarray | None = None  # for each stored column, the input that it multiplies
    restore: Callable[[np.ndarray], np.ndarray] | None = None  # undoes a change to the values

    @property
    def row_bytes(self) -> int:
        import gguf

        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.dtype]]
        return self.whole_shape[-1] // weights * size

    @property
    def stored_bytes(self) -> int:
        """Of all rows."""
        return math.prod(self.whole_shape[:-1]) * self.row_bytes

    @property
    def is_quantized(self) -> bool:
        return self.dtype not in DTYPES

    @property
    def block_format(self) -> BlockFormat | None:
        if self.dtype not in BLOCK_TYPES or self.restore:
            return None
        return BlockFormat(
            self.dtype, b"" if self.input_order is None else self.input_order.tobytes()
        )

    def packed(self) -> BlockQuantized:
        whole = BlockQuantized.of(
            BLOCK_TYPES[self.dtype], self.raw(), self.shape[1], self.input_order
        )
        return whole if self.rows is None else whole[self.rows]

    def transposed(self) -> StoredTensor:
        raise InputError(f"{self} has shape {list(self.shape)}, which suits no model")

    def unstacked(self) -> list[StoredTensor]:
        part_bytes = self.stored_bytes // self.whole_shape[0]
        offsets = range(self.offset, self.offset + self.stored_bytes, part_bytes)
        return [replace(self, offset=each, whole_shape=self.whole_shape[1:]) for each in offsets]

    def raw(self) -> np.ndarray:
        """[all rows, bytes in a row], as in the file."""
        # Copy-on-write, since Paddle takes no read-only array.
        flat = np.memmap(self.path, np.uint8, "c", self.offset, self.stored_bytes)
        return np.asarray(flat).reshape(-1, self.row_bytes)

    def read(self, most_rows: int | None = None) -> np.ndarray:
        """Floats keep their type, and codes become float32."""
        rows = slice(most_rows) if self.rows is None else self.rows[:most_rows]
        stored = self.raw().reshape(*self.whole_shape[:-1], -1)
        # The caller looks for the NaN that a damaged file gives.
        with np.errstate(all="ignore"):
            values = self._decode(stored)[rows] if stored.ndim == 1 else self._decode(stored[rows])
            if self.input_order is not None:
                values = values.take(np.argsort(self.input_order), axis=-1)
            return self.restore(values.astype(np.float32)) if self.restore else values

    def _decode(self, stored: np.ndarray) -> np.ndarray:
        import gguf

        if self.dtype in DTYPES:
            return stored.view(DTYPES[self.dtype])
        # All at once, the library would hold the result twice.
        kind, rows = gguf.GGMLQuantizationType[self.dtype], stored.reshape(-1, self.row_bytes)
        values = np.empty((len(rows), self.whole_shape[-1]), np.float32)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            values[part] = gguf.dequantize(rows[part], kind)
        return values.reshape(*stored.shape[:-1], -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedKeysAndValues(StoredTensor):
    """MLA's kv_b_proj, which is stored as two tensors. It can be read only as float32."""

    keys: GgufTensor  # [heads, rank, key channels]
    values: GgufTensor  # [heads, value channels, rank]

    def read(self, most_rows: int | None = None) -> np.ndarray:
        heads, rank, _ = self.keys.shape
        wanted = most_rows and -(-most_rows * heads // self.whole_shape[0])
        keys, values = (each.read(wanted).astype(np.float32) for each in (self.keys, self.values))
        return np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, rank)[:most_rows]
