"""Presents Paddle's tensors as transformers names and shapes them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.packed_tensors import join_integers, join_mxfp4
from fastdeploy_mtp.formats.stored_tensor import StoredTensor
from fastdeploy_mtp.formats.tensor_layout import text_model_of
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp.models.layers.names import layer_of

_ROOT = re.compile(r"^(ernie|llama|qwen2|qwen3|qwen3_moe|deepseek_v3)\.")
_FUSED = re.compile(r"(.*)\.(qkv_proj|up_gate_proj|gate_up_fused_proj)\.(weight|bias)")


def open_checkpoint(folder: Path, config: ModelConfig) -> Checkpoint:
    return language_model_of(Checkpoint.open(folder), config)


def language_model_of(stored: Checkpoint, config: ModelConfig) -> Checkpoint:
    """Its tensors as transformers would name and shape them, whoever saved them."""
    checkpoint = stored.select(lambda _: True)
    checkpoint.fp8_block = config.quantization.fp8_block
    tensors = join_integers(text_model_of(checkpoint.tensors), config.quantization)
    if _is_paddle_layout(tensors, config.hidden_size):
        tensors = dict(_from_paddle_layout(tensors, config))
    checkpoint.tensors = join_mxfp4(config.tensor_layout.apply(tensors))
    checkpoint.scale_tensors = text_model_of(checkpoint.scale_tensors)
    return checkpoint


def _is_paddle_layout(tensors: Mapping[str, StoredTensor], hidden_size: int) -> bool:
    """Newer Paddle code uses transformers' names, so then only the shapes tell."""
    if any(_ROOT.match(name) for name in tensors):
        return True
    shapes = [each.shape for name, each in tensors.items() if name.endswith("down_proj.weight")]
    return bool(shapes) and all(s[1:] == (hidden_size,) != s[:1] for s in shapes)


def _from_paddle_layout(
    tensors: Mapping[str, StoredTensor], config: ModelConfig
) -> Iterator[tuple[str, StoredTensor]]:
    for stored_name, tensor in tensors.items():
        name = _ROOT.sub("model.", stored_name)
        if tensor.dtype == "U16":  # NumPy has no bf16.
            tensor = replace(tensor, dtype="BF16")
        is_tied = config.tie_word_embeddings and tensor.shape[:1] == (config.vocab_size,)
        is_table = "embed_tokens" in name or ("lm_head" in name and is_tied)
        if name.endswith(".weight") and not is_table:
            tensor = tensor.transposed()
        if not (fused := _FUSED.fullmatch(name)):
            yield name, tensor
            continue
        outputs = tensor.shape[0] if tensor.shape else 0
        if fused[2] == "qkv_proj":
            attention = config.layers[layer_of(name, config.num_hidden_layers) or 0].mixer
            if not isinstance(attention, AttentionSpec):
                raise InputError(f"{tensor} does not suit the attention in config.json")
            parts = _qkv_rows(attention, by_kv_head=not stored_name.startswith("ernie."))
        else:  # The gate comes first under both names.
            parts = dict(
                zip(("gate", "up"), np.arange(outputs // 2 * 2).reshape(2, -1), strict=True)
            )
        if outputs != (expected := sum(map(len, parts.values()))):
            raise InputError(f"{tensor} has {outputs} outputs; expected {expected}")
        for part, rows in parts.items():
            yield f"{fused[1]}.{part}_proj.{fused[3]}", replace(tensor, rows=rows)


def _qkv_rows(spec: AttentionSpec, by_kv_head: bool) -> dict[str, np.ndarray]:
    groups = spec.num_kv_heads if by_kv_head else 1
    rows = np.arange(spec.query_size + 2 * spec.kv_size).reshape(groups, -1)
    ends = np.array([spec.query_size, spec.query_size + spec.kv_size]) // groups
    return {name: part.ravel() for name, part in zip("qkv", np.split(rows, ends, 1), strict=True)}
