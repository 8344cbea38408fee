"""Settings that Paddle's CPU libraries read once, so that they must be made before its import."""

import contextlib
import ctypes
import os
from pathlib import Path

from fastdeploy_mtp.host import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_process(num_threads: int | None) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    processor = cpuinfo.read_text() if cpuinfo.exists() else ""
    if "AuthenticAMD" in processor and " avx2" in processor:
        # Paddle's MKL otherwise runs SSE code on AMD, at a third of the speed.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    # Products alternate with single-threaded ops, through which MKL's threads should sleep.
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    # Keep freed activations rather than fault their pages in again at every step.
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

    import paddle
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, user_api="blas")  # NumPy's threads would spin against Paddle's.
    paddle.base.core.set_num_threads(num_threads or usable_cores())
