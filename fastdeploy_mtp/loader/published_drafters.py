"""Opens EAGLE-3 and DFlash checkpoints, as their authors, SpecForge or speculators saved them."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fastdeploy_mtp.config import MAX_SPECULATIVE_TOKENS, Count, Positive, Size
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.model_folder import TORCH_WEIGHTS, weight_files
from fastdeploy_mtp.formats.packed_tensors import join_integers
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.formats.torch_file import list_torch_file
from fastdeploy_mtp.models.config import ModelConfig, MtpSpec
from fastdeploy_mtp.models.families import naming_faults_of, text_settings
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.families.llama import Llama
from fastdeploy_mtp.models.families.qwen import Qwen3
from fastdeploy_mtp.models.head_source import DFlashSpec, Eagle3Spec, HeadSource
from fastdeploy_mtp.models.layers.attention import AttentionSpec

_ONLY_FOR_TRAINING = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


class _Eagle3(msgspec.Struct, kw_only=True):
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class _DFlash(msgspec.Struct, kw_only=True):
    target_hidden_size: Size | None = None
    block_size: Annotated[int, msgspec.Meta(ge=2, le=MAX_SPECULATIVE_TOKENS)]
    mask_token_id: Count
    target_layer_ids: tuple[int, ...] = ()
    aux_hidden_state_layer_ids: tuple[int, ...] = ()
    sample_from_anchor: bool = False
    sliding_window_non_causal: bool = False
    is_causal: bool | None = None
    input_embedding_scale: Positive = 1.0
    output_multiplier: Positive = 1.0
    final_logit_softcapping: Annotated[float, msgspec.Meta(ge=0)] = 0.0


def open_published_drafter(folder: Path, method: str, target: ModelConfig) -> HeadSource:
    settings = read_json(path := folder / "config.json")
    tensors = _open(folder)
    with naming_faults_of(path):
        has_qk_norm = "layers.0.self_attn.q_norm.weight" in tensors.tensors
        model = _describe(settings, Qwen3 if has_qk_norm else Llama)
        read = _read_eagle3 if method == "eagle3" else _read_dflash
        spec, aux_layers, width = read(settings, model, target.num_hidden_layers)
    tensors.tensors = join_integers(tensors.tensors, model.quantization)
    tensors.fp8_block = model.quantization.fp8_block

    # Its tables may be padded differently, but must have a row for each of the target's tokens.
    embedding = tensors.tensors.get("embed_tokens.weight")
    borrows = not (embedding and "lm_head.weight" in tensors.tensors)
    if (
        (width or model.hidden_size) != target.hidden_size
        or (embedding.shape[0] if embedding else model.vocab_size) < target.vocab_size
        or (borrows and model.hidden_size != target.hidden_size)
        or (isinstance(spec, DFlashSpec) and spec.mask_token_id >= target.vocab_size)
    ):
        raise InputError(
            f"the drafter in {folder} is for a model with vocabulary and hidden size "
            f"{model.vocab_size, width or model.hidden_size}; this model has "
            f"{target.vocab_size, target.hidden_size}"
        )
    if not all(0 <= layer < target.num_hidden_layers for layer in aux_layers):
        raise InputError(
            f"the drafter in {folder} reads the outputs of layers {aux_layers}; this model has "
            f"layers 0 to {target.num_hidden_layers - 1}"
        )
    return HeadSource(spec, tensors, aux_layers)


def _open(folder: Path) -> Checkpoint:
    if not weight_files(folder) and (path := folder / TORCH_WEIGHTS).exists():
        stored = Checkpoint(folder, {each.name: each for each in list_torch_file(path)})
    else:
        stored = Checkpoint.open(folder)
    renamed = {
        re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model.")): tensor
        for name, tensor in stored.tensors.items()
        if name not in _ONLY_FOR_TRAINING
    }
    return dataclasses.replace(stored, tensors=renamed)


def _describe(settings: dict[str, Any], family: type[Family]) -> ModelConfig:
    """Only `layer_types` gives a drafter's layer a window, whatever its family."""
    own = text_settings(settings.get("transformer_layer_config") or settings)
    own["quantization_config"] = settings.get("quantization_config") or {}
    parsed = msgspec.convert(own, family)
    config, layers = parsed.describe(), []
    for index, layer in enumerate(config.layers):
        assert isinstance(layer.mixer, AttentionSpec)
        mixer = dataclasses.replace(layer.mixer, window=parsed.window(index, by_default=False))
        layers.append(dataclasses.replace(layer, mixer=mixer))
    return dataclasses.replace(config, layers=tuple(layers))


def _read_eagle3(
    settings: dict[str, Any], model: ModelConfig, target_layers: int
) -> tuple[Eagle3Spec, tuple[int, ...], int | None]:
    nested = text_settings(settings.get("eagle_config") or {})
    own = msgspec.convert(nested | text_settings(settings), _Eagle3)
    if model.num_hidden_layers > 1:
        raise ValueError("an EAGLE-3 head of several layers is not supported")
    if nested.get("use_aux_hidden_state") is False or settings.get("parallel_drafting"):
        raise ValueError("use_aux_hidden_state false and parallel_drafting are not supported")
    # SpecForge's eagle_config names layers by their outputs, and the others by their inputs.
    named = own.eagle_aux_hidden_state_layer_ids
    by_output = named and not settings.get("eagle_aux_hidden_state_layer_ids")
    entered = named or (2, target_layers // 2, target_layers - 3)
    norms = "layers.0.input_layernorm", "layers.0.hidden_norm"
    spec = Eagle3Spec(
        MtpSpec(model.layers[0], "layers.0", *norms, "fc", "norm", attends_to_joined=True),
        model.hidden_size,
        model.window,
        own.norm_before_residual,
        own.norm_before_fc,
        own.fc_norm,
        own.norm_output,
    )
    return spec, named if by_output else _before(entered), own.target_hidden_size


def _read_dflash(
    settings: dict[str, Any], model: ModelConfig, target_layers: int
) -> tuple[DFlashSpec, tuple[int, ...], int | None]:
    own = msgspec.convert(text_settings(settings | (settings.get("dflash_config") or {})), _DFlash)
    by_speculators = "speculators_model_type" in settings
    scale, cap = own.input_embedding_scale, own.final_logit_softcapping or None
    spec = DFlashSpec(
        dataclasses.replace(model, embedding_scale=scale, logit_soft_cap=cap),
        own.block_size,
        own.mask_token_id,
        own.sample_from_anchor,
        window_moves=not by_speculators,
        window_is_causal=own.is_causal is not False and not own.sliding_window_non_causal,
        full_attention_is_causal=bool(own.is_causal),
        output_multiplier=own.output_multiplier,
    )
    count, last = model.num_hidden_layers, target_layers - 3
    spread = [round(1 + at * (last - 1) / max(1, count - 1)) for at in range(count)]
    default = tuple(spread) if count > 1 else (target_layers // 2,)
    aux_layers = own.target_layer_ids or _before(own.aux_hidden_state_layer_ids) or default
    return spec, aux_layers, own.target_hidden_size


def _before(layers: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(layer - 1 for layer in layers)
