"""The names and meanings that KV scales are stored under. docs/kv-cache.md lists them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdeploy_mtp.backend import KV_BOUNDS, KvScales
from fastdeploy_mtp.config import FP8, INT8
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.quantization.settings import Quantization

_PARTS = ("k", "v")
# vLLM's scales for quantised queries and probabilities count too, and are left unused.
_SCALE_NAME = re.compile(
    r"\.self_attn\.(cache[kv]_matmul\.activation|(\w+\.)?(k|v|kv|q|prob))_(scale|zero_point)$"
)
_FASTDEPLOY = "cache{part}_matmul.activation"
_STEMS = (_FASTDEPLOY, "{part}", "{part}_proj.{part}", "attn.{part}", "kv")
# Real keys and values fit fp16. A far wider range rounds them all to zero, or overflows.
_WIDEST_RANGE = 1e9


def is_scale_name(name: str) -> bool:
    return bool(_SCALE_NAME.search(name))


@dataclass(frozen=True)
class Naming:
    root: str = "model"
    stem: str = _FASTDEPLOY

    def key(self, checkpoint_prefix: str, part: str, kind: str = "scale") -> str:
        """A trained head's one layer goes by the name that FastDeploy gives an MTP layer."""
        layer = checkpoint_prefix.partition(".")[2] or "mtp_block.0"
        return f"{self.root}.{layer}.self_attn.{self.stem.format(part=part)}_{kind}"


def reorder_keys(scales: KvScales, order: np.ndarray) -> KvScales:
    """Files list a key's channels as the checkpoint does, and the cache may not."""
    steps, zero_points = scales.steps.copy(), scales.zero_points.copy()
    steps[0], zero_points[0] = steps[0][:, order], zero_points[0][:, order]
    return KvScales(scales.quant_type, steps, zero_points)


def short_decimals(steps: np.ndarray) -> np.ndarray:
    """Four digits, which is all that our files keep."""
    return np.vectorize(lambda step: float(f"{step:.4g}"))(steps)


def name_scales(checkpoint_prefix: str, scales: KvScales, zero_points: bool) -> dict[str, Any]:
    """One layer's entries for our own file, with one number for a head whose channels agree."""
    kinds = {"scale": short_decimals(scales.steps)}
    if zero_points:
        kinds["zero_point"] = scales.zero_points.astype(float).round(2)
    entries = {}
    for kind, both in kinds.items():
        for part, values in zip(_PARTS, both, strict=False):
            brief = values[:, 0] if (values == values[:, :1]).all() else values
            entries[Naming().key(checkpoint_prefix, part, kind)] = brief.tolist()
    return entries


class StoredScales:
    """The scales of one file or checkpoint."""

    def __init__(
        self,
        source: str,
        values: Mapping[str, Any],
        *,
        are_tensors: bool = False,
        steps_for: str | None = None,
    ) -> None:
        """`steps_for` is the cache type that the source says its steps are for."""
        self.source = source
        self._values = values
        self._naming = _detect_naming(values)
        self._is_fastdeploy = self._naming.stem == _FASTDEPLOY
        self._has_zero_points = any(name.endswith("_zero_point") for name in values)
        self._are_bounds = are_tensors and self._is_fastdeploy and not self._has_zero_points
        self._needs_heads = are_tensors and self._is_fastdeploy
        # The one cache type that the scales suit, or None if they suit both.
        self.quant_type: str | None = steps_for or FP8
        if self._is_fastdeploy and self._has_zero_points:
            self.quant_type = INT8
        elif self._are_bounds:
            self.quant_type = None

    def check_declared(self, declared: Quantization, checkpoint_prefix: str, dim: int) -> None:
        """In FastDeploy these settings decide what a tensor means, so they must agree with it."""
        if not self._needs_heads:
            return
        zero_point = self._naming.key(checkpoint_prefix, "k", "zero_point")
        if declared.has_zero_point not in (None, self._has_zero_points):
            raise InputError(
                f"has_zero_point is {str(declared.has_zero_point).lower()}, but {self.source} "
                f"{'holds' if self._has_zero_points else 'lacks'} {zero_point}"
            )
        key = self._naming.key(checkpoint_prefix, "k")
        if declared.is_channel_wise is not None and key in self._values:
            shape = np.shape(self._values[key])
            if declared.is_channel_wise != (np.prod(shape) % dim == 0 and shape[-1] >= dim):
                raise InputError(
                    f"is_channel_wise is {str(declared.is_channel_wise).lower()}, but {key} in "
                    f"{self.source} has shape {list(shape)}"
                )

    def has_layer(self, checkpoint_prefix: str) -> bool:
        return self._naming.key(checkpoint_prefix, "k") in self._values

    def check_no_layer(self, checkpoint_prefix: str) -> None:
        if (key := self._naming.key(checkpoint_prefix, "k")) in self._values:
            raise InputError(f"{self.source} holds {key}, for a layer that this model lacks")

    def layer(
        self, checkpoint_prefix: str, quant_type: str, slot: tuple[int, int, int]
    ) -> KvScales:
        parts, kv_heads, dim = slot

        def both(kind: str) -> np.ndarray:
            keys = [self._naming.key(checkpoint_prefix, part, kind) for part in _PARTS[:parts]]
            return np.stack([self._read(key, kv_heads, dim) for key in keys])

        steps = both("scale") / np.float32(KV_BOUNDS[quant_type] if self._are_bounds else 1)
        has_zero_points = self._has_zero_points and quant_type == INT8
        zero_points = both("zero_point") if has_zero_points else np.zeros_like(steps)
        for kind, codes in (("scale", KV_BOUNDS[quant_type]), ("zero_point", abs(zero_points))):
            for part, reach in zip(_PARTS, steps.astype(np.float64) * codes, strict=False):
                if reach.max() > _WIDEST_RANGE:
                    raise InputError(
                        f"{self._naming.key(checkpoint_prefix, part, kind)} in {self.source} is "
                        f"too large: it is for values up to {reach.max():.3g}, and the limit is "
                        f"{_WIDEST_RANGE:g}"
                    )
        return KvScales(quant_type, steps, zero_points)

    def _read(self, key: str, kv_heads: int, dim: int) -> np.ndarray:
        if key not in self._values:
            raise InputError(f"{self.source} lacks the KV scale {key}")
        place = f"{key} in {self.source}"
        try:
            if any(isinstance(each, bool) for each in np.array(self._values[key], object).flat):
                raise TypeError
            with np.errstate(over="ignore"):
                values = np.asarray(self._values[key]).astype(np.float32, casting="same_kind")
        except (TypeError, ValueError):
            raise InputError(f"{place} must be a number or a regular list of numbers") from None
        if not np.isfinite(values).all():
            raise InputError(f"{place} is not finite")
        if key.endswith("_scale") and (values < 1e-30).any():
            raise InputError(f"{place} must be above 0")
        shapes = [[kv_heads], [kv_heads, dim], [kv_heads * dim]] + [[]] * (not self._needs_heads)
        if _squeezed(values.shape) not in map(_squeezed, shapes):
            raise InputError(
                f"{place} has shape {list(values.shape)}; expected {shapes[0]} or {shapes[1]}"
            )
        return np.broadcast_to(values.reshape(min(values.size, kv_heads), -1), (kv_heads, dim))


def _squeezed(shape: Any) -> list[int]:
    return [size for size in shape if size != 1]


def _detect_naming(values: Mapping[str, Any]) -> Naming:
    for stem in _STEMS:
        endings = tuple(f".self_attn.{stem.format(part=part)}_scale" for part in _PARTS)
        for name in values:
            if name.endswith(endings):
                return Naming(name.partition(".")[0], stem)
    return Naming()
