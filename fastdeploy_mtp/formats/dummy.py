"""Random weights, made in whatever shape a model asks for."""

import functools
import math
import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.stored_tensor import StoredTensor

# A matrix's rows are overlapping windows on one list of numbers, so making it costs nothing.
_ROW_STEP, _FIRST_ROWS = 17, 4096
_DEVIATION = 0.02


@functools.lru_cache(maxsize=8)
def _numbers(bits_of_count: int) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal(1 << bits_of_count, np.float32)
    return (values * _DEVIATION).astype(ml_dtypes.bfloat16)


@dataclass(frozen=True, eq=False)
class _RandomTensor(StoredTensor):
    def read(self, most_rows: int | None = None) -> np.ndarray:
        shape = self.whole_shape
        if len(shape) < 2 and not self.name.endswith("bias"):  # a norm's gain, or some other factor
            return np.ones(shape, ml_dtypes.bfloat16)
        first, rows = zlib.crc32(self.name.encode()) % _FIRST_ROWS, math.prod(shape[:-1])
        numbers = _numbers(((_FIRST_ROWS + rows) * _ROW_STEP + shape[-1]).bit_length())
        windows = np.lib.stride_tricks.sliding_window_view(numbers, shape[-1])[::_ROW_STEP]
        return windows[first : first + rows].reshape(shape)[:most_rows]


class DummyCheckpoint(Checkpoint):
    """It lists only the tensors that have been read."""

    def find(self, name: str) -> StoredTensor:
        return self.tensors.get(name) or _RandomTensor(name, self.folder, 0, "BF16", ())

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> StoredTensor:
        self.tensors[name] = _RandomTensor(name, self.folder, 0, "BF16", shape)
        return super()._claim(name, shape, ("BF16",))

    def tensor(self, name: str, *shape: int, dtypes: tuple[str, ...] = ()) -> np.ndarray:
        return self._claim(name, shape, dtypes).read()
