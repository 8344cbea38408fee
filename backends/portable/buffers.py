"""Integer buffers on the host, and float buffers on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle


class HostBuffer:
    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.array = np.zeros(shape, dtype)
        self.version = 0
        self._uploaded: tuple[int, int, paddle.Tensor] | None = None

    def write(self, values: Sequence[Any] | np.ndarray) -> None:
        self.array[: len(values)] = values
        self.version += 1

    def write_row(self, row: int, values: Sequence[int] | np.ndarray) -> None:
        self.array[row, : len(values)] = values
        self.version += 1

    def read(self, rows: int) -> np.ndarray:
        return self.array[:rows]

    def leading(self, rows: int) -> paddle.Tensor:
        if not self._uploaded or self._uploaded[:2] != (self.version, rows):
            self._uploaded = self.version, rows, paddle.to_tensor(self.array[:rows])
        return self._uploaded[2]


class TensorBuffer:
    """Holds only the rows last given: on XPU, assigning to a slice copies the whole tensor."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.tensor = paddle.zeros([1, *shape[1:]], "float32")

    def write(self, values: Sequence[Any] | np.ndarray) -> None:
        self.tensor = paddle.to_tensor(np.asarray(values, np.float32))

    def write_row(self, row: int, values: Sequence[int] | np.ndarray) -> None:
        whole = self.read(self.shape[0])
        whole[row, : len(values)] = values
        self.write(whole)

    def read(self, rows: int) -> np.ndarray:
        result, held = (
            np.zeros((min(rows, self.shape[0]), *self.shape[1:]), np.float32),
            self.tensor,
        )
        held = held[: len(result)].numpy()
        result[tuple(map(slice, held.shape))] = held
        return result

    def leading(self, rows: int) -> paddle.Tensor:
        missing = rows - self.tensor.shape[0]
        if missing > 0:
            return paddle.concat([self.tensor, paddle.zeros([missing, *self.shape[1:]], "float32")])
        return self.tensor[:rows] if missing else self.tensor
