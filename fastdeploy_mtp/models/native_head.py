"""Finds the MTP layer that a model was published with."""

from dataclasses import dataclass
from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.config import AttentionConfig, Experts, HeadLayout, ModelConfig
from fastdeploy_mtp.models.files import MTP_FOLDER, weight_files
from fastdeploy_mtp.models.weights.checkpoint import Checkpoint
from fastdeploy_mtp.models.weights.stored import StoredTensor

_COPIES_OF_THE_TARGETS = (".embed_tokens.", ".shared_head.head.")


class _NativeCheckpoint(Checkpoint):
    FINGERPRINTED = ""


@dataclass(frozen=True)
class NativeHead:
    checkpoint: Checkpoint
    layout: HeadLayout
    attention: AttentionConfig
    experts: Experts | None
    tapped_layers: tuple[int, ...]


def take_mtp_tensors(checkpoint: Checkpoint, config: ModelConfig) -> dict[str, StoredTensor]:
    """Removes them from the checkpoint."""
    prefixes = config.native_head.all_layers if config.native_head else ()
    names = [name for name in checkpoint.tensors if name.startswith(prefixes)]
    return {name: checkpoint.tensors.pop(name) for name in names}


def find_native_head(
    target: Checkpoint, tensors: dict[str, StoredTensor], config: ModelConfig
) -> NativeHead | None:
    """`tensors` are those that were taken from the target's own files."""
    if tensors:
        return _head(target, tensors, target, config)
    folder = target.folder / MTP_FOLDER
    if config.native_head and weight_files(folder):
        return open_native_head(folder, target, config)
    return None


def open_native_head(folder: Path, target: Checkpoint, config: ModelConfig) -> NativeHead:
    source = Checkpoint.open(folder, config)
    if not (tensors := take_mtp_tensors(source, config)):
        raise InputError(f"{folder} holds neither a head from train-mtp nor this model's MTP layer")
    return _head(source, tensors, target, config)


def _head(
    source: Checkpoint, tensors: dict[str, StoredTensor], target: Checkpoint, config: ModelConfig
) -> NativeHead:
    """Only the first MTP layer is used, at every depth."""
    layout = config.native_head
    assert layout
    parts = layout.layer, layout.embedding_norm, layout.hidden_norm, layout.projection, layout.norm
    prefixes = tuple(f"{part}." for part in parts)
    own = {
        name: tensor
        for name, tensor in (target.tensors | tensors).items()  # ERNIE's norm is the target's.
        if name.startswith(prefixes) and not any(each in name for each in _COPIES_OF_THE_TARGETS)
    }
    return NativeHead(
        _NativeCheckpoint(source.folder, own, source.scale_tensors, source.fp8_block),
        layout,
        config.attention,
        config.experts if layout.has_experts else None,
        (config.num_hidden_layers - 1,) if layout.precedes_final_norm else (),
    )
