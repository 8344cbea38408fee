"""An outside package's back end: the xpu adapter, with the CPU in place of the card.

The CPU lacks two kernels that XPU has. Their stand-ins log the call as Paddle would.
"""

import sys

import paddle

from fastdeploy_mtp_backends.portable import PortableBackend
from fastdeploy_mtp_backends.xpu import XpuBackend

_gather = paddle.Tensor.gather


def log(kernel, tensor):
    dtype = str(tensor.dtype).removeprefix("paddle.")
    print(f"{kernel} API kernel key: [CPU, NCHW, {dtype}]", file=sys.stderr)


def gather(x, index, axis=0):
    if x.dtype != paddle.float16:
        return _gather(x, index, axis)
    log("gather", x)
    return paddle.to_tensor(x.numpy().take(index.numpy(), axis))


paddle.Tensor.gather = gather


class XpuOnCpu(XpuBackend):
    open_device = PortableBackend.open_device
    available_memory = PortableBackend.available_memory

    def multiply(self, rows, weights):
        log("matmul", rows)
        assert weights.dtype == rows.dtype
        left, right = (each.astype("float32").numpy() for each in (rows, weights))
        return paddle.to_tensor(left @ right.swapaxes(-1, -2)).astype(rows.dtype)

    multiply_batches = multiply
