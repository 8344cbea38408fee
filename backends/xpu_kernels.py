"""The Paddle kernels that the xpu back end uses. A test keeps the list complete."""

import paddle
from paddle.base.data_feeder import convert_dtype

_DTYPES = {
    "abs": "float32",
    "add": "float32 int64",
    "any": "bool",
    "arange": "int32 int64",
    "argmax": "float32",
    "argsort": "float32",
    "bitwise_and": "int64",
    "bitwise_not": "bool",
    "cast": "bfloat16 bool float16 float32 int32 int64 int8",
    "clip": "float32 int64",
    "concat": "float32 int64",
    "cumsum": "float32 int64",
    "divide": "float32",
    "equal": "int32 int64",
    "exp": "float32",
    "expand": "float32 int64",
    "flatten": "float32 int32 int64",
    "floor": "float32",
    "floor_divide": "int64",
    "full": "float16 float32 int32 int64 int8",
    "full_like": "float32",
    "gather": "bfloat16 float16 float32 int8",
    "gelu": "float32",
    "greater_equal": "float32 int32 int64",
    "greater_than": "float32",
    "index_elementwise_put_with_tensor": "float16 float32 int8",
    "less_equal": "float32",
    "less_than": "float32 int32",
    "log": "float32",
    "log_softmax": "float32",
    "logical_and": "bool",
    "logical_not": "bool",
    "logical_or": "bool",
    "logsumexp": "float32",
    "matmul": "bfloat16 float32",
    "max": "float32",
    "maximum": "float32",
    "mean": "float32",
    "minimum": "int64",
    "multiply": "float32 int64",
    "relu": "float32",
    "rsqrt": "float32",
    "scale": "float32 int64",
    "scatter": "float32",
    "sigmoid": "float32",
    "silu": "float32",
    "slice": "float32 int32 int64",
    "softmax": "float32",
    "split": "float32 int32",
    "split_with_num": "float32",
    "square": "float32",
    "stack": "bfloat16 float32 int8",
    "subtract": "float32 int64",
    "sum": "float32 int64",
    "take_along_axis": "float32",
    "tanh": "float32",
    "topk": "float32",
    "transpose": "float32",
    "unsqueeze": "float32 int64",
    "where": "float32",
}
NEEDED = frozenset((name, dtype) for name, dtypes in _DTYPES.items() for dtype in dtypes.split())


def missing_kernels(device: int) -> frozenset[tuple[str, str]]:
    """Those that the installed Paddle does not list for this card."""
    core = paddle.base.core
    listed = {
        (kernel, convert_dtype(dtype).replace("uint16", "bfloat16"))
        for name, dtypes in core.get_xpu_device_op_list(core.get_xpu_device_version(device)).items()
        for kernel in (name, core._get_phi_kernel_name(name))  # It has many legacy names.
        for dtype in dtypes
    }
    return NEEDED - listed
