"""The file that `calibrate` writes. docs/internals/formats.md describes it."""

from dataclasses import dataclass
from typing import Any

from fastdeploy_mtp.config import KV_QUANT_TYPES, Size
from fastdeploy_mtp.formats.versioned import FileFormat


@dataclass(frozen=True)
class Calibration:
    base_model: str
    base_fingerprint: str
    head_fingerprint: str | None
    kv_cache_quant_type: str
    max_model_len: Size  # the positions that the scales cover
    record: dict[str, Any]  # for people; nothing reads it back
    scales: dict[str, Any]
    has_zero_points: bool = False

    def __post_init__(self) -> None:
        if self.kv_cache_quant_type not in KV_QUANT_TYPES:
            raise ValueError(f"kv_cache_quant_type {self.kv_cache_quant_type!r} is not supported")
        if self.has_zero_points and not any(key.endswith("_zero_point") for key in self.scales):
            raise ValueError("has_zero_points is true, but every activation_zero_point is missing")


SCALES_FORMAT = FileFormat("fastdeploy-mtp-kv-scales", 1, Calibration, "calibrate")
