"""A base model's tensor with an adapter's changes, which are made each time that it is read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.formats.lora_adapter import Factors
from fastdeploy_mtp.formats.stored_tensor import StoredTensor

_ROWS_AT_ONCE = 256  # so that the update is never held whole


@dataclass(frozen=True, eq=False, kw_only=True)
class MergedTensor(StoredTensor):
    read_base: Callable[[], np.ndarray]  # as floats, with any scales applied
    is_base_quantized: bool = False
    factors: Factors | None = None
    bias: tuple[StoredTensor, float] | None = None
    token_rows: tuple[StoredTensor, list[int]] | None = None

    def __str__(self) -> str:
        return f"{self.name}, merged with {self.path},"

    @property
    def was_quantized(self) -> bool:
        return self.is_base_quantized

    def read(self, most_rows: int | None = None) -> np.ndarray:
        base = self.read_base()
        # What a file's mapping gives is private too, so float32 is changed in place.
        values = np.require(base, np.float32, ["C", "W"])
        del base
        # The caller reports what is not finite.
        with np.errstate(all="ignore"):
            if self.token_rows:
                values[self.token_rows[1]] = _floats(self.token_rows[0])
            if self.bias:
                values += _floats(self.bias[0]) * self.bias[1]
            if self.factors:
                _add_product(values, self.factors)
        return values[:most_rows]


def _floats(tensor: StoredTensor) -> np.ndarray:
    return tensor.read().astype(np.float32)


def _add_product(values: np.ndarray, factors: Factors) -> None:
    a, b = _floats(factors.a) * factors.scale, _floats(factors.b)
    magnitude = _floats(factors.magnitude).ravel() if factors.magnitude else None
    for start in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        values[rows] += b[rows] @ a
        if magnitude is not None:
            values[rows] *= (magnitude[rows] / np.linalg.norm(values[rows], axis=1))[:, None]
