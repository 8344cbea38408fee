"""How a trained MTP head is stored. docs/internals/formats.md describes the format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from fastdeploy_mtp.backend.blocks import Piece
from fastdeploy_mtp.config import Size
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.formats.versioned import FileFormat, write_whole
from fastdeploy_mtp.quantization.weights import dequantize_int8, quantize_int8


@dataclass(frozen=True)
class LayerShape:
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    rms_norm_eps: float = 1e-6
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")

    @property
    def query_size(self) -> int:
        return self.num_attention_heads * self.head_dim


@dataclass(frozen=True)
class HeadConfig:
    base_model: str
    base_fingerprint: str
    vocab_size: Size
    draft_vocab_size: Size
    layer: LayerShape
    rope_theta: float
    training: dict[str, Any]  # a record for people; nothing reads it back
    tapped_layers: tuple[int, ...] = ()  # the target's layers whose output the head also reads


_FORMAT = FileFormat("fastdeploy-mtp-head", 2, HeadConfig, "train-mtp")


class HeadCheckpoint(Checkpoint):
    FINGERPRINTED = "layer."

    def weight(self, name: str, outputs: int, inputs: int) -> np.ndarray:
        values = self.tensor(name, outputs, inputs, dtypes=("I8",))
        return dequantize_int8(values, self.tensor(f"{name}_scale", outputs, dtypes=("F32",)))

    def unchecked_weight(self, name: str, outputs: int, inputs: int) -> Callable[[], Piece]:
        return lambda: Piece.whole(self.weight(name, outputs, inputs))


@dataclass(frozen=True)
class TrainedHead:
    config: HeadConfig
    checkpoint: HeadCheckpoint

    def draft_token_ids(self) -> np.ndarray:
        size = self.config.draft_vocab_size
        token_ids = self.checkpoint.tensor("draft_token_ids", size, dtypes=("I32",))
        if token_ids.min() < 0 or token_ids.max() >= self.config.vocab_size:
            raise InputError(
                f"draft_token_ids in {self.checkpoint.folder} lie outside the vocabulary"
            )
        return token_ids


def is_trained_head(folder: Path) -> bool:
    return read_json(folder / "config.json", required=False).get("format") == _FORMAT.name


def read_head_config(folder: Path) -> HeadConfig:
    return _FORMAT.read(folder / "config.json")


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
    _FORMAT.write(folder / "config.json", config)
