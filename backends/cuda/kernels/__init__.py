"""Triton kernels over raw pointers. They know neither Paddle nor torch.

Each launcher takes a bound on the rows, which sizes the grid, and then `count`, from which the
kernel reads their real number.
"""

from typing import Protocol

import numpy as np

# Fusing a multiply with an add is the compiler's choice, which could differ between tile shapes.
EXACT = {"enable_fp_fusion": False}


class Array(Protocol):
    """Dense device memory."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def data_ptr(self) -> int: ...
