"""The cuda back end on torch's memory and stream. Under Triton's interpreter it needs no GPU."""

import ctypes
import functools
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.plugin import ROOT
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp_backends.cuda import adapter
from fastdeploy_mtp_backends.cuda.async_ops import AsyncCudaBackend
from fastdeploy_mtp_backends.cuda.device import Gpu, Memory
from fastdeploy_mtp_backends.cuda.tile_check import choose_tiles

IS_REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
LIBRARY = Path(os.environ["CARD_FOLDER"]) / "ops.so"


def build_ops() -> None:
    compiler = ["nvcc", "-fmad=false", "-arch=native", "-Xcompiler=-fPIC"]
    if IS_REHEARSAL:
        compiler = ["c++", "-xc++", "-ffp-contract=off", "-fPIC"]
    source = ROOT / "custom_ops/cuda/launch.cu"
    subprocess.run([*compiler, "-std=c++17", "-O3", "-shared", source, "-o", LIBRARY], check=True)


class TorchFramework:
    def __init__(self, stream: int) -> None:
        self._stream, self._library = ctypes.c_void_p(stream), ctypes.CDLL(str(LIBRARY))

    def allocate(self, size: int) -> Memory:
        return torch.zeros(max(size, 1), dtype=torch.uint8)

    def run_op(self, name: str, threads: int, fields: Sequence[Memory | int]) -> None:
        words = np.array([each if isinstance(each, int) else each.data_ptr() for each in fields])
        launch = getattr(self._library, f"fdmtp_launch_{name}")
        launch.restype = ctypes.c_char_p
        if error := launch(words.tobytes(), ctypes.c_int64(threads), self._stream):
            raise RuntimeError(f"{name}: {error.decode()}")


@functools.cache
def _own_stream() -> Any:
    torch.set_default_device("cuda")
    torch.cuda.set_stream(stream := torch.cuda.Stream())  # The default one cannot be captured.
    return stream


def create_backend() -> AsyncCudaBackend:
    if IS_REHEARSAL:
        from fastdeploy_mtp_backends.cuda.interpreter import Interpreter

        return AsyncCudaBackend(TorchFramework(0), Interpreter())
    framework = TorchFramework(stream := _own_stream().cuda_stream)
    framework.allocate(1)  # This makes torch's context current.
    choose_tiles(backend := AsyncCudaBackend(framework, Gpu(stream)))
    return backend


def create(config: EngineConfig) -> AsyncCudaBackend:
    """The entry point. Random matrices of one shape are packed once, which saves minutes."""
    assert config.has_dummy_weights
    pack, packed = adapter.pack, {}

    def pack_once(weight: Any, bits: int, is_gated: bool, bias: np.ndarray | None) -> Any:
        if (key := (weight.shape, bits, is_gated, bias is None)) not in packed:
            packed[key] = pack(weight, bits, is_gated, bias)
        return packed[key]

    mock.patch.object(adapter, "pack", pack_once).start()
    return create_backend()
