"""How a trained MTP head is stored and found. docs/heads.md describes the format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.config import AttentionConfig, HeadLayout, LayerShape, ModelConfig, Size
from fastdeploy_mtp.models.files import read_json
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.models.versioned import FileFormat, write_whole
from fastdeploy_mtp.models.weights.checkpoint import Checkpoint
from fastdeploy_mtp.quantization.weights import dequantize_int8, quantize_int8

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
    tapped_layers: tuple[int, ...] = ()  # the target's layers whose output the head also reads


_FORMAT = FileFormat("fastdeploy-mtp-head", 2, HeadConfig, "train-mtp")


class HeadCheckpoint(Checkpoint):
    FINGERPRINTED = "layer."

    def weight(self, name: str, outputs: int, inputs: int) -> np.ndarray:
        values = self.tensor(name, outputs, inputs, dtypes=("I8",))
        return dequantize_int8(values, self.tensor(f"{name}_scale", outputs, dtypes=("F32",)))


@dataclass(frozen=True)
class HeadFiles:
    config: HeadConfig
    checkpoint: HeadCheckpoint
    layout = HeadLayout(
        "layer", "embedding_norm", "hidden_norm", "projection", "norm", attends_to_joined=True
    )
    experts = None

    @property
    def attention(self) -> AttentionConfig:
        shape = self.config.layer
        return AttentionConfig(shape, Rope(self.config.rope_theta), shape.head_dim)

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self.config.tapped_layers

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


def open_head(folder: Path, model: ModelConfig) -> HeadFiles:
    config = read_head_config(folder)
    own, models = ((each.vocab_size, each.layer.hidden_size) for each in (config, model))
    if own != models:
        raise InputError(
            f"the head in {folder} is for {config.base_model}, with vocabulary and hidden size "
            f"{own}; this model has {models}"
        )
    if not all(0 <= layer < model.num_hidden_layers for layer in config.tapped_layers):
        raise InputError(
            f"the head in {folder} reads layers {config.tapped_layers}; this model has "
            f"{model.num_hidden_layers}"
        )
    return HeadFiles(config, HeadCheckpoint.open(folder))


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


def find_bundled_head(model: ModelConfig, fingerprint: Callable[[], str]) -> Path | None:
    """A large model's fingerprint is slow to take, so the shapes are compared first."""
    for path in sorted(BUNDLED_HEADS.glob("*/config.json")):
        head = read_head_config(path.parent)
        fits = head.layer.hidden_size == model.layer.hidden_size
        if fits and head.base_fingerprint == fingerprint():
            return path.parent
    return None
