"""Integer buffers, which the host reads, and float buffers, which stay on the device."""

from collections.abc import MutableSet, Sequence
from typing import Any

import numpy as np
import paddle

from .uploads import upload


class IntBuffer:
    """It lives on the host, unless an op on the device has filled it."""

    def __init__(self, shape: Sequence[int], dtype: str, uploaded: MutableSet["IntBuffer"]) -> None:
        """`uploaded` holds the buffers that the device has used before."""
        self.version = 0
        self._array, self._uploaded = np.zeros(shape, dtype), uploaded
        self._rows = 0  # that were written last
        self._tensor: paddle.Tensor | None = None  # those rows, unless they have changed since
        self._is_on_host = True

    @property
    def array(self) -> np.ndarray:
        if not self._is_on_host and self._tensor is not None:
            self._array[: self._rows], self._is_on_host = self._tensor.numpy(), True
        return self._array

    def write(self, values: Sequence[Any] | np.ndarray) -> None:
        self._array[: len(values)] = values
        self._change(len(values), None)

    def write_row(self, row: int, values: Sequence[int] | np.ndarray) -> None:
        self.array[row, : len(values)] = values
        self._change(row + 1, None)

    def hold(self, tensor: paddle.Tensor) -> None:
        self._change(len(tensor), tensor)

    def read(self, rows: int) -> np.ndarray:
        return self.array[:rows]

    def leading(self, rows: int) -> paddle.Tensor:
        """The other buffers that have changed travel with it, since the pass will want them too."""
        if self._tensor is None or rows > self._rows:
            values = self.array[: max(rows, self._rows)]
            self._uploaded.add(self)
            others = [
                each
                for each in self._uploaded
                if each._tensor is None and each._rows and each is not self
            ]
            tensors = upload([values, *(each._array[: each._rows] for each in others)])
            for each, tensor in zip([self, *others], tensors, strict=True):
                each._tensor, each._rows = tensor, len(tensor)
        assert self._tensor is not None
        return self._tensor if rows == self._rows else self._tensor[:rows]

    def _change(self, rows: int, tensor: paddle.Tensor | None) -> None:
        self._rows, self._tensor, self._is_on_host = rows, tensor, tensor is None
        self.version += 1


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
