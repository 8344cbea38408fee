"""Gives a GGUF model's tensors the names, shapes and order that transformers has."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.architectures import Architecture, read_architecture
from fastdeploy_mtp.formats.gguf.blocks import Block, read_blocks
from fastdeploy_mtp.formats.gguf.hparams import Hparams
from fastdeploy_mtp.formats.gguf.model import open_model
from fastdeploy_mtp.formats.gguf.rope import ROPE_TENSORS
from fastdeploy_mtp.formats.gguf.tensor import JoinedKeysAndValues
from fastdeploy_mtp.formats.stored_tensor import StoredTensor

# In these tables, a module's name stands for its weight and its bias.
_OUTSIDE = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_IN_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    # MLA
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    # Gated DeltaNet
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    # Experts
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_gate_up_exps": "mlp.experts.{}.gate_up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    # Gemma
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp.scale": "mlp.gate.scale",
    "ffn_down_exps.scale": "mlp.gate.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    # MTP
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
    "nextn.embed_tokens": "embed_tokens",
}
_IN_MTP_MODULE = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
# llama-quantize drops their first axis, of length 1.
_SINGLE_ROWS = ("shared_expert_gate.weight", "moe_statics.e_score_correction_bias")


def list_gguf(path: Path) -> dict[str, StoredTensor]:
    architecture, given = read_architecture(model := open_model(path))
    outside, blocks = read_blocks(model, given)
    found: dict[str, StoredTensor] = {}
    for name, tensor in _with_values_restored(outside, architecture).items():
        if name not in ROPE_TENSORS:
            found[_translate(name, _OUTSIDE) or _refuse(tensor)] = tensor
    names = _IN_BLOCK | dict(architecture.names)
    for index, block in blocks.items():
        block = _with_values_restored(_in_order(block, architecture, given, index), architecture)
        prefix, in_module = f"model.layers.{index}", {}
        if architecture.has_mtp_module and index >= given.layers:
            prefix = f"mtp.layers.{index - given.layers}"
            in_module = _IN_MTP_MODULE if index == given.layers else {}
        for name, stored in _with_keys_and_values_joined(block).items():
            whole_name = _translate(name, in_module)
            whole_name = whole_name or f"{prefix}.{_translate(name, names) or _refuse(stored)}"
            found.update(_shaped(whole_name, stored))
    return found


def _translate(name: str, table: Mapping[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    if module in table and kind in ("weight", "bias"):
        return f"{table[module]}.{kind}"
    return table.get(name) if module or name == "ssm_a" else None


def _refuse(tensor: StoredTensor) -> str:
    raise InputError(f"{tensor.path} holds {tensor.name}, which no supported model uses")


def _with_values_restored(tensors: Block, architecture: Architecture) -> Block:
    restored = dict(tensors)
    for name, tensor in tensors.items():
        if name == "ssm_a":
            restored[name] = replace(tensor, restore=lambda stored: np.log(-stored))
        elif architecture.adds_one_to_norms and name.endswith("norm.weight") and "ssm" not in name:
            restored[name] = replace(tensor, restore=lambda stored: stored - 1)
    return restored


def _in_order(block: Block, architecture: Architecture, given: Hparams, index: int) -> Block:
    block = dict(block)
    rows: dict[str, np.ndarray] = {}  # by module: for each row, where it is stored
    if architecture.interleaves_qk:
        if (dim := given.head_dim(index)) % 2:
            raise InputError(f"{next(iter(block.values()))} is for heads of an odd size, {dim}")
        for name in ("attn_q", "attn_k"):
            if tensor := block.get(f"{name}.weight"):
                rows[name] = np.arange(tensor.shape[0]).reshape(-1, dim // 2, 2).swapaxes(1, 2)
    is_tiled = architecture.tiles_value_heads and given.ssm_time_step_rank != given.ssm_group_count
    if is_tiled and (output := block.get("ssm_out.weight")):
        heads = np.arange(given.ssm_time_step_rank).reshape(-1, given.ssm_group_count).T.ravel()
        values = np.arange(given.ssm_inner_size).reshape(len(heads), -1)[heads].ravel()
        channels = np.concatenate([np.arange(given.ssm_keys), given.ssm_keys + values])
        rows |= dict.fromkeys(("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"), heads)
        rows |= {"attn_gate": values, "attn_qkv": channels, "ssm_conv1d": channels}
        block["ssm_out.weight"] = replace(output, input_order=np.argsort(values))
    for name, tensor in block.items():
        if (order := rows.get(name.removesuffix(".weight").removesuffix(".bias"))) is not None:
            block[name] = tensor.with_rows(order.ravel())
    return block


def _with_keys_and_values_joined(block: Block) -> Mapping[str, StoredTensor]:
    keys, values = block.pop("attn_k_b.weight", None), block.pop("attn_v_b.weight", None)
    if not (keys and values) or "attn_kv_b.weight" in block:
        return block
    heads, rank, key_dim = keys.shape
    shape = heads * (key_dim + values.shape[1]), rank
    joined = JoinedKeysAndValues(
        keys.name, keys.path, keys.offset, "F32", shape, keys=keys, values=values
    )
    return {**block, "attn_kv_b.weight": joined}


def _shaped(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    if "{}" in name:
        for index, expert in enumerate(tensor.unstacked()):
            yield from _shaped(name.format(index), expert)
    elif ".gate_up_proj." in name:
        halves = np.arange(tensor.shape[0]).reshape(2, -1)
        for part, rows in zip(("gate", "up"), halves, strict=True):
            yield name.replace("gate_up", part), tensor.with_rows(rows)
    elif name.endswith("conv1d.weight"):
        channels, taps = tensor.whole_shape
        yield name, replace(tensor, whole_shape=(channels, 1, taps))
    elif name.endswith(_SINGLE_ROWS) and len(tensor.shape) == 1:
        yield name, replace(tensor, whole_shape=(1, *tensor.shape))
    else:
        yield name, tensor
