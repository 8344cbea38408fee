"""What the adapter needs of a GPU, and those services over CUDA's driver."""

import ctypes
import os
import subprocess
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fastdeploy_mtp.errors import EngineError, InputError

_OLDEST_GPU = 8, 0  # for bf16 on tensor cores


class Memory(Protocol):
    """A framework's tensor, which frees its memory when it is dropped."""

    def data_ptr(self) -> int: ...


class Framework(Protocol):
    """Owns the memory and the stream, and calls the ops of custom_ops/cuda."""

    def allocate(self, size: int) -> Memory:
        """Zeroed bytes."""

    def run_op(self, name: str, threads: int, fields: Sequence[Memory | int]) -> None: ...


class Device(Protocol):
    """Everything runs in order, on one stream."""

    name: str
    processors: int

    def free_memory(self) -> int: ...

    def pinned(self, size: int) -> np.ndarray:
        """Host bytes that can be copied without a wait."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """Takes addresses on either side."""

    def synchronize(self) -> None: ...

    def mark(self) -> Callable[[], None]:
        """The function waits for all that was started before this call, and for nothing later."""

    def capture(self, launch: Callable[[], None], load: Callable[[], None]) -> Callable[[], None]:
        """A graph of what `launch` starts, or EngineError. Running `load` loads its kernels."""


def assemble_for_cuda_12() -> None:
    """From sm_90 on, Triton would use CUDA 13's assembler, whose output older drivers refuse."""
    import triton

    triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path


def launch_triton_on(stream: int) -> None:
    """Triton knows only torch's stream and the default one."""
    import triton

    # Its search for other makers' cards imports torch, and a CPU-only torch then hides the GPU.
    os.environ.setdefault("TRITON_DEFAULT_BACKEND", "nvidia")
    try:
        triton.runtime.driver.active.get_current_stream = lambda _: stream
    except (RuntimeError, subprocess.CalledProcessError) as error:
        raise InputError(
            "Triton could not start. It needs a C compiler and Python's headers at run time "
            f"(Debian, Ubuntu: `apt install gcc python3-dev`): {error}"
        ) from None


class Gpu:
    """The GPU that is current in this thread, on a framework's stream."""

    def __init__(self, stream: int) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._stream = driver.CUstream(stream)
        device, attributes = self._call("cuCtxGetDevice"), driver.CUdevice_attribute
        major, minor, self.processors = (
            self._call(
                "cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), device
            )
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
            )
        )
        model = self._call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        self.name = f"{model}, sm_{major}{minor}"
        if (major, minor) < _OLDEST_GPU:
            raise InputError(f"the cuda backend needs sm_80 or later, and this GPU is {self.name}")
        if self._call("cuDriverGetVersion") < 13_000:
            assemble_for_cuda_12()
        launch_triton_on(stream)

    def free_memory(self) -> int:
        return self._call("cuMemGetInfo")

    def pinned(self, size: int) -> np.ndarray:
        address = int(self._call("cuMemHostAlloc", size, 0))
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, self._driver.cuMemFreeHost, address)
        return np.ctypeslib.as_array(memory)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._call("cuMemcpyAsync", destination, source, size, self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def mark(self) -> Callable[[], None]:
        event = self._call(
            "cuEventCreate", self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        )
        self._call("cuEventRecord", event, self._stream)

        def wait() -> None:
            self._call("cuEventSynchronize", event)

        weakref.finalize(wait, self._driver.cuEventDestroy, event)
        return wait

    def capture(self, launch: Callable[[], None], load: Callable[[], None]) -> Callable[[], None]:
        driver = self._driver
        load()  # Kernels are compiled and loaded on first use, which a capture cannot include.
        # Relaxed, as the garbage collector may free a tensor at any moment.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            launch()
        finally:
            graph = self._call("cuStreamEndCapture", self._stream)
        try:
            executable = self._call("cuGraphInstantiate", graph, 0)
        finally:
            driver.cuGraphDestroy(graph)

        def replay() -> None:
            self._call("cuGraphLaunch", executable, self._stream)

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def _call(self, name: str, *arguments: object) -> Any:
        """Returns the first result, if there is one."""
        status, *results = getattr(self._driver, name)(*arguments)
        if status:
            raise EngineError(f"{name} failed with {status.name}")
        return results[0] if results else None
