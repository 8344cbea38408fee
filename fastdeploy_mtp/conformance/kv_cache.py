"""Writing K and V, and reading them back."""

import ml_dtypes
import numpy as np

from fastdeploy_mtp.backend import KV_BOUNDS, Backend, CacheShape, KvScales
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.conformance.support import LIMITS, Check, expect_equal, floats
from fastdeploy_mtp.ipc.messages import Clipping
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.models.rows import make_rows

SOME_SHAPE = CacheShape(2, 24, LIMITS.block_size)


def random_scales(
    rng: np.random.Generator, kv_type: str, kv_heads: int, dim: int, parts: int = 2
) -> KvScales:
    """Narrow enough that some normal values are clipped."""
    size = (parts, kv_heads, dim)
    steps = rng.uniform(2, 5, size) / KV_BOUNDS[kv_type]
    zero_points = rng.uniform(-30, 30, size) * (kv_type == INT8)
    return KvScales(kv_type, steps.astype(np.float32), zero_points.astype(np.float32))


def uniform_scales(kv_type: str, step: float, dim: int) -> KvScales:
    steps = np.full((2, 1, dim), step, np.float32)
    return KvScales(kv_type, steps, np.zeros_like(steps))


def stored(kv: np.ndarray, scales: KvScales) -> tuple[np.ndarray, int]:
    """What comes back from a cache, and the number of values that were clipped."""
    scaled = kv / scales.steps + scales.zero_points
    if scales.quant_type == INT8:
        codes, clipped = np.rint(scaled).clip(-127, 127), np.abs(scaled) > 127.5
    else:
        codes = scaled.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
        clipped = np.abs(scaled) > 464
    return (codes - scales.zero_points) * scales.steps, int(clipped.sum())


def _write_and_read(backend: Backend, kv: np.ndarray, scales: KvScales | None) -> np.ndarray:
    """At position 0 RoPE changes nothing."""
    count, _, kv_heads, dim = kv.shape
    cache = backend.kv_cache(CacheShape(kv_heads, dim, 16), 20, scales)
    rows, slots = make_rows(backend, LIMITS), np.random.default_rng(0).permutation(320)[:count]
    rows.count.write([count])
    rows.slots.write(slots)
    qkv = np.hstack([np.zeros((count, kv_heads * dim)), kv.reshape(count, -1)])
    backend.rope_and_cache(rows, floats(backend, qkv), floats(backend, Rope().table(1, dim)), cache)
    return backend.read_kv(cache, slots)


def _expect_clipping(backend: Backend, written: int, clipped: int) -> None:
    if backend.clipping() != Clipping(written, clipped):
        raise AssertionError(f"{backend.clipping()} should be {Clipping(written, clipped)}")


def quantised_write(backend: Backend, kv_type: str) -> None:
    for kv_heads, dim in [(2, 24), (1, 10), (3, 134)]:
        rng = np.random.default_rng(0)
        scales = random_scales(rng, kv_type, kv_heads, dim)
        kv = rng.normal(size=(60, 2, kv_heads, dim)).astype(np.float32)
        expected, clipped = stored(kv, scales)
        assert clipped
        backend.reset_clipping()
        expect_equal(_write_and_read(backend, kv, scales), expected)
        _expect_clipping(backend, kv.size, clipped)


def int8_rounding(backend: Backend) -> None:
    kv = np.tile(np.array([1.25, 1.75, -0.75, 100], np.float32), (1, 2, 1, 1))
    restored = _write_and_read(backend, kv, uniform_scales(INT8, 63.5 / 127, 4))
    expect_equal(restored.reshape(2, 4), [[1, 2, -1, 63.5]] * 2)
    _expect_clipping(backend, 8, 2)


def fp8_rounding(backend: Backend) -> None:
    codes = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    middles = (codes[1:] + codes[:-1]) / 2
    beside = [np.nextafter(middles, np.float32(end)) for end in (0, 999)]
    sizes = np.concatenate([codes, middles, *beside, np.array([1e-30, 465, 1e30], np.float32)])
    kv = np.stack([sizes, -sizes], 1).reshape(1, 2, 1, -1)
    scales = uniform_scales(FP8, 1, len(sizes))
    expect_equal(_write_and_read(backend, kv, scales), stored(kv, scales)[0])


def float_write(backend: Backend) -> None:
    kv = np.random.default_rng(0).normal(size=(50, 2, 2, 24)).astype(np.float16)
    expect_equal(_write_and_read(backend, kv, None), kv)
    _expect_clipping(backend, 0, 0)


CHECKS = [
    Check("fp16 cache: writing", float_write),
    *(Check(f"{each} cache: writing", quantised_write, (each,), each) for each in (INT8, FP8)),
    Check(f"{INT8} cache: halves round to even", int8_rounding, kv_type=INT8),
    Check(f"{FP8} cache: every code and midpoint", fp8_rounding, kv_type=FP8),
]
