"""Finds MTP heads: the layer that a model was published with, or a head from train-mtp."""

from collections.abc import Callable
from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.model_folder import MTP_FOLDER, weight_files
from fastdeploy_mtp.formats.stored_tensor import StoredTensor
from fastdeploy_mtp.formats.trained_head import (
    HeadCheckpoint,
    HeadConfig,
    TrainedHead,
    read_head_config,
)
from fastdeploy_mtp.loader.paddle_layout import open_checkpoint
from fastdeploy_mtp.models.config import ModelConfig, MtpSpec
from fastdeploy_mtp.models.head_source import HeadSource
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec
from fastdeploy_mtp.models.layers.norm import RMSNormSpec
from fastdeploy_mtp.models.rope import Rope, Rotary

BUNDLED_HEADS = Path(__file__).parent.parent / "heads"
_COPIES_OF_THE_TARGETS = (".embed_tokens.", ".shared_head.head.")


class _NativeCheckpoint(Checkpoint):
    FINGERPRINTED = ""


def take_mtp_tensors(checkpoint: Checkpoint, config: ModelConfig) -> dict[str, StoredTensor]:
    """Removes them from the checkpoint."""
    prefixes = config.mtp.prefixes if config.mtp else ()
    names = [name for name in checkpoint.tensors if name.startswith(prefixes)]
    return {name: checkpoint.tensors.pop(name) for name in names}


def find_native_head(
    target: Checkpoint, tensors: dict[str, StoredTensor], config: ModelConfig
) -> HeadSource | None:
    """`tensors` are those that were taken from the target's own files."""
    if tensors:
        return _head(target, tensors, target, config)
    folder = target.folder / MTP_FOLDER
    if config.mtp and weight_files(folder):
        return open_native_head(folder, target, config)
    return None


def open_native_head(folder: Path, target: Checkpoint, config: ModelConfig) -> HeadSource:
    source = open_checkpoint(folder, config)
    if not (tensors := take_mtp_tensors(source, config)):
        raise InputError(f"{folder} holds neither a head from train-mtp nor this model's MTP layer")
    return _head(source, tensors, target, config)


def _head(
    source: Checkpoint, tensors: dict[str, StoredTensor], target: Checkpoint, config: ModelConfig
) -> HeadSource:
    """Only the first MTP layer is used, at every depth."""
    spec = config.mtp
    assert spec
    parts = spec.layer_name, spec.embedding_norm, spec.hidden_norm, spec.projection, spec.norm
    prefixes = tuple(f"{part}." for part in parts)
    own = {
        name: tensor
        for name, tensor in (target.tensors | tensors).items()  # ERNIE's norm is the target's.
        if name.startswith(prefixes) and not any(each in name for each in _COPIES_OF_THE_TARGETS)
    }
    checkpoint = _NativeCheckpoint(source.folder, own, source.scale_tensors, source.fp8_block)
    return native_head(checkpoint, config)


def native_head(checkpoint: Checkpoint, config: ModelConfig) -> HeadSource:
    spec = config.mtp
    assert spec
    aux_layers = (config.num_hidden_layers - 1,) if spec.precedes_final_norm else ()
    return HeadSource(spec, checkpoint, aux_layers)


def find_bundled_head(model: ModelConfig, fingerprint: Callable[[], str]) -> Path | None:
    """A large model's fingerprint is slow to take, so the shapes are compared first."""
    for path in sorted(BUNDLED_HEADS.glob("*/config.json")):
        head = read_head_config(path.parent)
        if head.layer.hidden_size == model.hidden_size and head.base_fingerprint == fingerprint():
            return path.parent
    return None


def open_trained_head(folder: Path, model: ModelConfig) -> HeadSource:
    config = read_head_config(folder)
    own, models = (
        (config.vocab_size, config.layer.hidden_size),
        (model.vocab_size, model.hidden_size),
    )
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
    trained = TrainedHead(config, HeadCheckpoint.open(folder))
    return HeadSource(_trained_spec(config), trained.checkpoint, config.tapped_layers, trained)


def _trained_spec(config: HeadConfig) -> MtpSpec:
    shape = config.layer
    norm = RMSNormSpec(shape.rms_norm_eps)
    attention = AttentionSpec(
        shape.num_attention_heads,
        shape.num_key_value_heads,
        shape.head_dim,
        Rotary(Rope(config.rope_theta), shape.head_dim),
        shape.qkv_bias,
        shape.output_bias,
    )
    layer = LayerSpec(norm, attention, norm, MlpSpec(shape.intermediate_size, shape.mlp_bias))
    names = "layer", "embedding_norm", "hidden_norm", "projection", "norm"
    return MtpSpec(layer, *names, attends_to_joined=True)
