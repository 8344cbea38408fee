"""The Kunlunxin back end: the portable one, with the card's device, memory and types."""

import contextlib
import logging
import os
from collections.abc import Iterator

import numpy as np
import paddle

from fastdeploy_mtp.backend import CacheShape, refuse_cpu_options
from fastdeploy_mtp.config import FP8, INT8, DeviceOptions, EngineConfig
from fastdeploy_mtp.errors import EngineError, InputError

from .paddle_builds import XPU
from .portable import PortableBackend
from .portable.cache import PutRows
from .xpu_kernels import missing_kernels

_RESERVED_BYTES = 4 << 30  # for the temporaries of attention, sampling and widened weights
_TRUE_FLOATS = "XPU_PADDLE_FC_FLOAT"
_ASSIGNING_KERNEL = "index_elementwise_put_with_tensor"

_logger = logging.getLogger("fastdeploy_mtp")


class XpuBackend(PortableBackend):
    product_dtype = "bfloat16"
    cache_dtype = "float16"
    defaults = DeviceOptions(64, 2048, 0.9, async_scheduling=True)
    _missing: frozenset[tuple[str, str]] = frozenset()

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._has_int8_cache = self._can_assign("int8")
        if not (self._can_assign("float16") and self._can_assign("float32")):
            self.put_rows, self._has_int8_cache = _index_put, False
            if not _writes_rows(_index_put, "float16"):
                raise EngineError("this build of Paddle cannot write to a KV cache on XPU")

    def open_device(self, config: EngineConfig) -> str:
        refuse_cpu_options(config, "xpu")
        _refuse_fp8(config.kv_cache_quant_type)
        place = XPU.select_device()
        if paddle.__version__.startswith("3.2."):
            raise InputError(f"the xpu backend needs {XPU.package} 3.3, not {paddle.__version__}")
        # A missing op would otherwise run on the CPU, in silence and far slower. The flag does not
        # cover ops that the build leaves off its list for the card.
        paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
        self._missing = missing_kernels(int(place.partition(":")[2]))
        if slow := sorted(f"{k} ({dtype})" for k, dtype in self._missing if k != _ASSIGNING_KERNEL):
            message = "This build of Paddle runs these ops on the CPU, which is far slower: %s."
            _logger.warning(message, ", ".join(slow))
        return place

    def available_memory(self) -> int:
        XPU.empty_cache()
        xpu = paddle.device.xpu
        # memory_used() ignores XPU_VISIBLE_DEVICES, and so may describe another card.
        return max(0, xpu.memory_total() - xpu.memory_reserved() - _RESERVED_BYTES)

    def kv_block_bytes(self, shape: CacheShape, quant_type: str | None = None) -> int:
        _refuse_fp8(quant_type)
        if quant_type == INT8 and not self._has_int8_cache:
            raise InputError("this build of Paddle cannot write to an int8 KV cache on XPU")
        return super().kv_block_bytes(shape, quant_type)

    @contextlib.contextmanager
    def true_float_products(self) -> Iterator[None]:
        """Paddle reads this at each product. Left on, it would slow the bf16 ones too."""
        was_set = _TRUE_FLOATS in os.environ
        os.environ.setdefault(_TRUE_FLOATS, "1")
        try:
            yield
        finally:
            if not was_set:
                del os.environ[_TRUE_FLOATS]

    def _can_assign(self, dtype: str) -> bool:
        """Some builds lack the kernel, and others are reported to write garbage with it."""
        return (_ASSIGNING_KERNEL, dtype) not in self._missing and _writes_rows(
            self.put_rows, dtype
        )


def _index_put(stored: paddle.Tensor, rows: paddle.Tensor, values: paddle.Tensor) -> None:
    stored.index_put_((rows,), values)


def _writes_rows(put_rows: PutRows, dtype: str) -> bool:
    expected, rows = np.zeros((96, 128), dtype), np.array([70, 3, 41, 42])
    expected[rows] = np.random.default_rng(0).integers(-100, 100, (len(rows), 128))
    stored = paddle.zeros(expected.shape, dtype)
    try:
        put_rows(stored, paddle.to_tensor(rows), paddle.to_tensor(expected[rows]))
    except (RuntimeError, ValueError, TypeError, OSError):  # Paddle raises all of these.
        return False
    return np.array_equal(stored.numpy(), expected)


def _refuse_fp8(quant_type: str | None) -> None:
    if quant_type == FP8:
        raise InputError(f"the xpu backend has no {FP8} KV cache; use int8")
