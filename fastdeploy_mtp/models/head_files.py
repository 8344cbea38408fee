"""How a trained MTP head is stored and found. docs/heads.md describes the format."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors.numpy import save

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.checkpoint import Checkpoint
from fastdeploy_mtp.models.config import LayerShape, Size
from fastdeploy_mtp.models.files import read_json
from fastdeploy_mtp.quantization.weights import dequantize_int8, quantize_int8

FORMAT = "fastdeploy-mtp-head"
FORMAT_VERSION = 1
BUNDLED_HEADS = Path(__file__).parent.parent / "heads"


@dataclass(frozen=True)
class HeadConfig:
    base_model: str
    base_fingerprint: str
    vocab_size: Size
    draft_vocab_size: Size
    layer: LayerShape
    rope_theta: float
    training: dict[str, Any]  # a record for people; nothing reads it back


class HeadCheckpoint(Checkpoint):
    def weight(self, name: str, outputs: int, inputs: int) -> np.ndarray:
        values = self.tensor(name, outputs, inputs, dtypes=("I8",))
        return dequantize_int8(values, self.tensor(f"{name}_scale", outputs, dtypes=("F32",)))


def read_versioned(path: Path, name: str, version: int) -> dict[str, Any]:
    settings = read_json(path)
    if settings.get("format") != name:
        raise InputError(f"{path} was not written by `fastdeploy-mtp train-mtp`")
    if settings.get("format_version") != version:
        raise InputError(
            f"{path} has format_version {settings.get('format_version')}, but this release reads "
            f"version {version}. Upgrade fastdeploy-mtp"
        )
    return settings


def write_versioned(path: Path, name: str, version: int, contents: object) -> None:
    settings = {"format": name, "format_version": version, **msgspec.to_builtins(contents)}
    write_whole(path, msgspec.json.format(msgspec.json.encode(settings)) + b"\n")


def write_whole(path: Path, data: bytes) -> None:
    """Leaves the old file or the new one, never a part, however the process ends."""
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(data)
    os.replace(partial, path)


def read_head_config(folder: Path) -> HeadConfig:
    path = folder / "config.json"
    try:
        return msgspec.convert(read_versioned(path, FORMAT, FORMAT_VERSION), HeadConfig)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from None


def write_head(
    folder: Path, config: HeadConfig, weights: Mapping[str, np.ndarray], draft_token_ids: np.ndarray
) -> None:
    tensors = {"draft_token_ids": draft_token_ids.astype(np.int32)}
    for name, weight in weights.items():
        if weight.ndim == 2:
            tensors[name], tensors[f"{name}_scale"] = quantize_int8(np.ascontiguousarray(weight))
        else:
            tensors[name] = weight.astype(np.float32)
    write_whole(folder / "model.safetensors", save(tensors))
    write_versioned(folder / "config.json", FORMAT, FORMAT_VERSION, config)


def find_bundled_head(fingerprint: str) -> Path | None:
    for path in sorted(BUNDLED_HEADS.glob("*/config.json")):
        if read_head_config(path.parent).base_fingerprint == fingerprint:
            return path.parent
    return None
