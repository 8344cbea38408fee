"""The functions that gate an MLP's or an attention's channels, and other elementwise kernels."""

import triton
import triton.language as tl

from fastdeploy_mtp.backend import Activation

from . import EXACT, Array

_COLUMNS = 1024
_SILU, _GELU_TANH, _SWIGLU_OAI = (
    tl.constexpr(each.value)
    for each in (Activation.SILU, Activation.GELU_TANH, Activation.SWIGLU_OAI)
)


@triton.jit
def times_sigmoid(factor: tl.tensor, x: tl.tensor) -> tl.tensor:
    return factor / (1 + tl.exp(tl.minimum(-x, 88.0)))


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == _SILU:
        result = times_sigmoid(gate, gate) * up
    elif activation == _GELU_TANH:
        result = times_sigmoid(gate, gate * (1.59576912 + 0.0713548163 * gate * gate)) * up
    elif activation == _SWIGLU_OAI:
        gate = tl.minimum(gate, 7.0)
        result = times_sigmoid(gate, 1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1)
    else:
        result = times_sigmoid(up, gate)
    return result


@triton.jit
def _gate(
    count: tl.tensor,
    gates: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    x_width: tl.tensor,
    first_column: tl.tensor,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    inside = columns < width
    up = tl.load(x + row * x_width + first_column + columns, inside, 0.0)
    result = gated(tl.load(gates + row * width + columns, inside, 0.0), up, activation)
    tl.store(out + row * width + columns, result, inside)


def gate(
    rows: int,
    count: Array,
    gates: Array,
    activation: Activation,
    x: Array,
    out: Array,
    first_column: int,
) -> None:
    sizes = out.shape[1], x.shape[1], first_column, activation.value, _COLUMNS
    _gate[(rows, triton.cdiv(out.shape[1], _COLUMNS))](count, gates, x, out, *sizes, **EXACT)


@triton.jit
def _scale_rows(
    count: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    width: tl.tensor,
    x_width: tl.tensor,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    x += row * x_width + columns
    tl.store(x, tl.load(x, columns < width) * tl.load(factors + row), columns < width)


def scale_rows(rows: int, count: Array, x: Array, factors: Array, width: int) -> None:
    grid = rows, triton.cdiv(width, _COLUMNS)
    _scale_rows[grid](count, x, factors, width, x.shape[1], _COLUMNS, **EXACT)


@triton.jit
def _soft_cap(
    count: tl.tensor, x: tl.tensor, cap: tl.tensor, width: tl.tensor, block: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    x += row * width + columns
    values = tl.load(x, columns < width, 0.0)
    tl.store(x, times_sigmoid(2 * cap, values * (2 / cap)) - cap, columns < width)


def soft_cap(rows: int, count: Array, x: Array, cap: float) -> None:
    grid = rows, triton.cdiv(x.shape[1], _COLUMNS)
    _soft_cap[grid](count, x, float(cap), x.shape[1], _COLUMNS, **EXACT)
