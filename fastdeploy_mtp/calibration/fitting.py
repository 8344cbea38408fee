"""Fits one layer's scales to a sample of its K and V."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fastdeploy_mtp.backend import KV_BOUNDS, KvScales
from fastdeploy_mtp.config import FP8
from fastdeploy_mtp.quantization.kv_scales import short_decimals

# Multiples of the range that the sample spans: below 1 clips, and above 1 leaves room.
MARGINS = (0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0)
_SMALLEST_RANGE = 1e-6


@dataclass(frozen=True)
class Recipe:
    quant_type: str
    per_channel: bool = True
    zero_points: bool = True


@dataclass(frozen=True)
class Sample:
    kv: np.ndarray  # [rows, *slot]; row 0 is the token that begins a chat
    positions: np.ndarray
    halves: np.ndarray  # bool: each half's range is tried on the other half


def spread_over_positions(sample: Sample, rope_table: np.ndarray) -> Sample:
    """Moves every other row to a random position, by turning its K as RoPE would have.

    A slow channel's range depends on the position, and this reaches the end of a context that
    would take too long to compute.
    """
    rows = np.flatnonzero(sample.positions % 2)
    positions = sample.positions.copy()
    positions[rows] = np.random.default_rng(0).integers(1, len(rope_table), len(rows))
    old, new = (_as_complex(rope_table[each[rows], None]) for each in (sample.positions, positions))
    kv, width = sample.kv.copy(), rope_table.shape[1]
    turned = _as_complex(kv[rows, 0, :, :width]) * (new / old)
    kv[rows, 0, :, :width] = np.concatenate([turned.real, turned.imag], axis=-1)
    return Sample(kv, positions, sample.halves)


def fit_scales(sample: Sample, recipe: Recipe) -> KvScales:
    """Each head's K and V get the margin that errs least on rows that did not set the range."""
    halves = sample.kv[sample.halves], sample.kv[~sample.halves]
    errors = np.zeros((len(MARGINS), *sample.kv.shape[1:3]))
    for seen, unseen in (halves, halves[::-1]):
        low, high = _range(seen, recipe)
        # Channels differ a hundredfold in range, and the model weighs the small ones more.
        weights = np.maximum(high - low, _SMALLEST_RANGE) ** -2.0
        for error, margin in zip(errors, MARGINS, strict=True):
            missed = round_trip(unseen, _scales(low, high, margin, recipe)) - unseen
            error += (np.einsum("nphd,nphd->phd", missed, missed) * weights).sum(-1)
    margins = np.array(MARGINS, np.float32)[errors.argmin(0)][..., None]
    scales = _scales(*_range(sample.kv, recipe), margins, recipe)
    if recipe.zero_points and recipe.per_channel:
        scales = _centre_on_a_code(scales, sample.kv[0])
    return scales


def round_trip(kv: np.ndarray, scales: KvScales) -> np.ndarray:
    bound = KV_BOUNDS[scales.quant_type]
    codes = np.clip(kv / scales.steps + scales.zero_points, -bound, bound)
    if scales.quant_type == FP8:
        codes = codes.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    else:
        codes = np.rint(codes)
    return (codes - scales.zero_points) * scales.steps


def _as_complex(halves: np.ndarray) -> np.ndarray:
    first, second = np.split(halves, 2, axis=-1)
    return first + 1j * second


def _range(kv: np.ndarray, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    low, high = kv.min(0), kv.max(0)
    if not recipe.per_channel:
        low[:], high[:] = low.min(-1, keepdims=True), high.max(-1, keepdims=True)
    if not recipe.zero_points:
        high = np.maximum(high, -low)
        low = -high
    return low, high


def _scales(
    low: np.ndarray, high: np.ndarray, margin: float | np.ndarray, recipe: Recipe
) -> KvScales:
    # A constant channel must not get a step so fine that float32 cannot hold its zero point.
    width = np.maximum(high - low, np.maximum(np.abs(high) / 100, _SMALLEST_RANGE))
    steps = width * margin / (2 * KV_BOUNDS[recipe.quant_type])
    steps = short_decimals(steps).astype(np.float32)
    return KvScales(recipe.quant_type, steps, -(low + high) / 2 / steps)


def _centre_on_a_code(scales: KvScales, value: np.ndarray) -> KvScales:
    """Most attention goes to the first token, so its rounding error would not average out."""
    code = value / scales.steps + scales.zero_points
    return KvScales(scales.quant_type, scales.steps, scales.zero_points + np.rint(code) - code)
