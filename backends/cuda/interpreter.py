"""Stands in for a GPU under TRITON_INTERPRET=1: the real kernels run in NumPy, on host memory."""

import ctypes
import functools
import types
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from fastdeploy_mtp import host


class Interpreter:
    name = "Triton's interpreter"
    processors = 1

    def __init__(self) -> None:
        _adapt_interpreter()

    def free_memory(self) -> int:
        return host.available_memory()

    def pinned(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def synchronize(self) -> None:
        """Nothing runs behind the caller."""

    def mark(self) -> Callable[[], None]:
        return self.synchronize

    def capture(self, launch: Callable[[], None], load: Callable[[], None]) -> Callable[[], None]:
        return launch


def _numbers(handle: Any) -> np.ndarray:
    """The interpreter holds bf16 as its bits."""
    return handle.data.view(ml_dtypes.bfloat16) if handle.dtype == tl.bfloat16 else handle.data


@functools.cache
def _adapt_interpreter() -> None:
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    stock_cast, run_grid = builder.cast_impl, executor.__call__

    def cast(self: Any, source: Any, target: Any) -> Any:
        """The stock one truncates to bf16, where a GPU rounds."""
        if target.scalar != tl.bfloat16:
            return stock_cast(self, source, target)
        bits = source.data.astype(ml_dtypes.bfloat16).view(np.uint16)
        return interpreter.TensorHandle(bits, tl.bfloat16)

    def dot(self: Any, left: Any, right: Any, total: Any, *_: object) -> Any:
        """In float64, so that, as on tensor cores, a tile's shape does not change the result."""
        product = _numbers(left).astype(np.float64) @ _numbers(right).astype(np.float64)
        return interpreter.TensorHandle((product + total.data).astype(np.float32), tl.float32)

    builder.cast_impl, builder.create_dot = cast, dot
    # These checks would be worked out for every integer op, and then ignored.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    # Masked lanes hold anything, and a GPU does not warn of them.
    executor.__call__ = np.errstate(all="ignore")(run_grid)
    # It would copy torch tensors to the host and back.
    executor._init_args_hst = lambda self, arguments, options: (arguments, options)
    executor._restore_args_dev = lambda *_: None
    # It would patch the language again at every call of a function, which takes most of its time.
    for function in (dot, tl.standard.cdiv.fn):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda _: types.SimpleNamespace(restore=lambda: None)
