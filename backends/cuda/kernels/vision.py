"""The elementwise kernels and the norm that only image encoders use."""

import triton
import triton.language as tl

from . import EXACT, Array
from .activation import _COLUMNS, _GELU_TANH, gated


@triton.jit
def _layer_norm(
    count: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    if row >= tl.load(count):
        return
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0.0)
    values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
    values = values * tl.load(gain + columns, inside, 0.0) + tl.load(bias + columns, inside, 0.0)
    tl.store(out + row * width + columns, values, inside)


def layer_norm(
    rows: int, count: Array, x: Array, gain: Array, bias: Array, out: Array, epsilon: float
) -> None:
    block = triton.next_power_of_2(x.shape[1])
    warps = min(16, max(1, block // 512))
    arguments = count, x, gain, bias, out, epsilon, x.shape[1], block
    _layer_norm[(rows,)](*arguments, num_warps=warps, **EXACT)


@triton.jit
def _gelu(
    count: tl.tensor,
    x: tl.tensor,
    width: tl.tensor,
    approximate: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    x += row * width + columns
    values = tl.load(x, columns < width, 0.0)
    if approximate:
        values = gated(values, 1.0, _GELU_TANH)
    else:
        values *= 0.5 + 0.5 * tl.erf(values * 0.707106781)
    tl.store(x, values, columns < width)


def gelu(rows: int, count: Array, x: Array, approximate: bool) -> None:
    grid = rows, triton.cdiv(x.shape[1], _COLUMNS)
    _gelu[grid](count, x, x.shape[1], approximate, _COLUMNS, **EXACT)


@triton.jit
def _clamp(
    count: tl.tensor,
    x: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    if row >= tl.load(count):
        return
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0.0)
    values = tl.maximum(values, tl.load(bounds + columns, inside, 0.0))
    values = tl.minimum(values, tl.load(bounds + width + columns, inside, 0.0))
    tl.store(out + row * width + columns, values, inside)


def clamp(rows: int, count: Array, x: Array, bounds: Array, out: Array) -> None:
    grid = rows, triton.cdiv(x.shape[1], _COLUMNS)
    _clamp[grid](count, x, bounds, out, x.shape[1], _COLUMNS, **EXACT)
