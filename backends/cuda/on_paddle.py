"""The `cuda` entry point: the adapter on Paddle's memory, stream and custom ops."""

import importlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import paddle

from fastdeploy_mtp import native
from fastdeploy_mtp.backend import refuse_cpu_options
from fastdeploy_mtp.config import WEIGHT_BITS, EngineConfig
from fastdeploy_mtp.errors import InputError

from ..paddle_builds import CUDA
from .device import Gpu, Memory

if TYPE_CHECKING:
    from .adapter import CudaBackend


class PaddleFramework:
    def __init__(self, place: str) -> None:
        native.load()
        self._place = place

    def allocate(self, size: int) -> Memory:
        return paddle.zeros([max(size, 1)], "uint8", device=self._place)

    def run_op(self, name: str, threads: int, fields: Sequence[Memory | int]) -> None:
        target, *others = (field for field in fields if not isinstance(field, int))
        words = [field if isinstance(field, int) else -1 for field in fields[1:]]
        native.run_op(f"fdmtp_cuda_{name}", target, others or [target], words, threads)


def create(config: EngineConfig) -> "CudaBackend":
    refuse_cpu_options(config, "cuda")
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    place = "cpu" if is_interpreted else CUDA.select_device()
    for module in ("triton", "cuda.bindings")[: 2 - is_interpreted]:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise InputError(
                f"the cuda backend needs {module} ({error}). Install it with:\n  "
                'pip install "triton>=3.9,<3.10" "cuda-bindings>=12.8,<14"'
            ) from None
    from .collectives import CollectiveCudaBackend
    from .tile_check import choose_tiles

    framework = PaddleFramework(place)
    if is_interpreted:
        from .interpreter import Interpreter

        return CollectiveCudaBackend(framework, Interpreter())
    CUDA.empty_cache()  # What an earlier model freed would count as used.
    framework.allocate(1)  # This makes Paddle's context current.
    device = Gpu(paddle.device.current_stream().stream_base.cuda_stream)
    choose_tiles(
        backend := CollectiveCudaBackend(framework, device),
        WEIGHT_BITS.get(config.quantization or "", 16),
    )
    return backend
