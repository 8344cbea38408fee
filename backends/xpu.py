"""The Kunlunxin back end: the portable one, with the card's device, memory and types."""

import paddle

from fastdeploy_mtp.backend import CacheShape, refuse_cpu_options
from fastdeploy_mtp.config import FP8, EngineConfig
from fastdeploy_mtp.errors import InputError

from .paddle_builds import XPU
from .portable import PortableBackend

_RESERVED_BYTES = 4 << 30  # for the temporaries of attention, sampling and widened weights


class XpuBackend(PortableBackend):
    product_dtype = "bfloat16"
    cache_dtype = "float16"

    def open_device(self, config: EngineConfig) -> str:
        refuse_cpu_options(config, "xpu")
        _refuse_fp8(config.kv_cache_quant_type)
        place = XPU.select_device()
        # A missing op would otherwise run on the CPU, in silence and far slower.
        paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
        return place

    def available_memory(self) -> int:
        xpu = paddle.device.xpu
        xpu.empty_cache()
        # memory_used() ignores XPU_VISIBLE_DEVICES, and so may describe another card.
        return max(0, xpu.memory_total() - xpu.memory_reserved() - _RESERVED_BYTES)

    def kv_block_bytes(self, shape: CacheShape, quant_type: str | None = None) -> int:
        _refuse_fp8(quant_type)
        return super().kv_block_bytes(shape, quant_type)


def _refuse_fp8(quant_type: str | None) -> None:
    if quant_type == FP8:
        raise InputError(f"the xpu backend has no {FP8} KV cache; use int8")
