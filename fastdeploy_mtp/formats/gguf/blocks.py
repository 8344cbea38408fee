"""Sorts a GGUF model's tensors into blocks, and checks them against its metadata."""

import re
from dataclasses import replace

import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.hparams import Hparams
from fastdeploy_mtp.formats.gguf.model import GgufModel
from fastdeploy_mtp.formats.gguf.tensor import GgufTensor

Block = dict[str, GgufTensor]  # by names such as "attn_q.weight"

_IN_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.(.*)")
# A block that has the first of these weights needs the others. Any of several will do.
_COMPANIONS = {
    "attn_norm": "attn_output|ssm_out ffn_down|ffn_down_exps ffn_norm|post_attention_norm",
    "attn_output": "attn_q|attn_q_b",
    "attn_v": "attn_k",
    "attn_k_b": "attn_v_b",
    "attn_v_b": "attn_k_b",
    "ssm_out": "attn_qkv|ssm_in ssm_conv1d ssm_norm",
    "ffn_down": "ffn_gate ffn_up",
    "ffn_down_exps": "ffn_gate_inp ffn_gate_exps|ffn_gate_up_exps ffn_up_exps|ffn_gate_up_exps",
}


def read_blocks(model: GgufModel, given: Hparams) -> tuple[Block, dict[int, Block]]:
    """The tensors outside the blocks, and those of each block, with fused ones taken apart."""
    outside: Block = {}
    blocks: dict[int, Block] = {}
    for name, tensor in model.tensors.items():
        if not (found := _IN_BLOCK.fullmatch(name)):
            outside[name] = tensor
        elif (index := int(found[1])) < given.block_count:
            blocks.setdefault(index, {})[found[2]] = tensor
        else:
            raise InputError(f"{tensor} is beyond its block_count, {given.block_count}")
    for index, block in blocks.items():
        _check_shapes(block, _shapes(given, index, block))
        _unfuse(block, given, index)
        for name, companions in _COMPANIONS.items():
            for each in companions.split() if f"{name}.weight" in block else ():
                if not any(f"{one}.weight" in block for one in each.split("|")):
                    raise _lacking(model, f"blk.{index}.{each.partition('|')[0]}.weight")
    if not model.has("nextn.eh_proj.weight", given.layers):  # Many files leave the MTP layer out.
        blocks = {index: block for index, block in blocks.items() if index < given.layers}
    return outside, blocks


def check_complete(model: GgufModel, given: Hparams) -> None:
    outside, _ = read_blocks(model, given)
    norms = (f"blk.{index}.attn_norm.weight" for index in range(given.layers))
    for name in ("token_embd.weight", "output_norm.weight", *norms):
        if name not in model.tensors:
            raise _lacking(model, name)
    table = vocab_size(model), given.embedding_length
    per_layer = given.embedding_length_per_layer_input * given.layers
    shapes = {"token_embd": table, "output": table, "output_norm": table[1:]}
    _check_shapes(outside, shapes | {"per_layer_token_embd": (table[0], per_layer)})


def vocab_size(model: GgufModel) -> int:
    return model.tensors["token_embd.weight"].shape[0]


def _lacking(model: GgufModel, name: str) -> InputError:
    return InputError(f"{model.path} lacks the tensor {name}")


def _check_shapes(tensors: Block, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind in ("weight", "bias") and (shape := shapes.get(module)):
            shape = shape[:-1] if kind == "bias" and len(shape) > 1 else shape
        elif not (shape := shapes.get(name)):
            continue
        if tensor.shape != shape:
            raise InputError(
                f"{tensor} has shape {list(tensor.shape)}, but the file's metadata gives "
                f"{list(shape)}"
            )


def _shapes(given: Hparams, index: int, block: Block) -> dict[str, tuple[int, ...]]:
    hidden, heads, dim = given.embedding_length, given.attention_head_count, given.head_dim(index)
    inner, experts = given.mlp_size(index), given.expert_count
    expert, rank = given.expert_feed_forward_length, given.attention_kv_lora_rank
    queries, keys, value_dim = _queries(given, index), _keys(given, index), given.value_dim(index)
    value_heads, values = given.ssm_time_step_rank, given.ssm_inner_size
    channels, rotated = given.ssm_keys + values, given.rope_dimension_count or 0
    shared = given.expert_shared_count * expert or given.expert_shared_feed_forward_length
    return {
        **dict.fromkeys(("attn_norm", "ffn_norm", "post_attention_norm"), (hidden,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (dim,)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, hidden)),
        "attn_q": (queries, hidden),
        "attn_qkv": (channels if "ssm_out.weight" in block else queries + 2 * keys, hidden),
        "attn_output": (hidden, heads * value_dim),
        "attn_q_a": (given.attention_q_lora_rank, hidden),
        "attn_q_b": (queries, given.attention_q_lora_rank),
        "attn_kv_a_mqa": (rank + rotated, hidden),
        "attn_kv_b": (heads * (dim - rotated + value_dim), rank),
        "attn_k_b": (heads, rank, dim - rotated),
        "attn_v_b": (heads, value_dim, rank),
        **dict.fromkeys(("ssm_a", "ssm_dt"), (value_heads,)),
        **dict.fromkeys(("ssm_alpha", "ssm_beta"), (value_heads, hidden)),
        **dict.fromkeys(("ssm_ba", "ssm_beta_alpha"), (2 * value_heads, hidden)),
        **dict.fromkeys(("ssm_in", "attn_qkv_gate"), (channels + values, hidden)),
        "attn_gate": (values, hidden),
        "ssm_conv1d": (channels, given.ssm_conv_kernel),
        "ssm_out": (hidden, values),
        "ffn_gate": (inner, hidden),
        "ffn_up": (inner * (1 + _has_fused_mlp(block, inner)), hidden),
        "ffn_down": (hidden, inner),
        "ffn_gate_inp": (experts, hidden),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, expert, hidden)),
        "ffn_gate_up_exps": (experts, 2 * expert, hidden),
        "ffn_down_exps": (experts, hidden, expert),
        **dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), (shared, hidden)),
        "ffn_down_shexp": (hidden, shared),
    }


def _queries(given: Hparams, index: int) -> int:
    has_gates = given.ssm_inner_size > 1  # Qwen's hybrids keep them among the queries.
    return given.attention_head_count * given.head_dim(index) * (1 + has_gates)


def _keys(given: Hparams, index: int) -> int:
    return given.kv_heads(index) * given.head_dim(index)


def _has_fused_mlp(block: Block, inner: int) -> bool:
    """As Phi has."""
    up = block.get("ffn_up.weight")
    return bool(up and up.shape[0] == 2 * inner and "ffn_gate.weight" not in block)


def _unfuse(block: Block, given: Hparams, index: int) -> None:
    keys, inner = _keys(given, index), given.mlp_size(index)
    value_heads, values = given.ssm_time_step_rank, given.ssm_inner_size
    fusions = {
        "attn_qkv_gate": {"attn_qkv": given.ssm_keys + values, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": value_heads, "ssm_alpha": value_heads},
    }
    if "ssm_out.weight" not in block:
        fusions["attn_qkv"] = {"attn_q": _queries(given, index), "attn_k": keys, "attn_v": keys}
    if _has_fused_mlp(block, inner):
        fusions["ffn_up"] = {"ffn_gate": inner, "ffn_up": inner}
    for name, parts in fusions.items():
        for kind in ("weight", "bias"):
            if fused := block.pop(f"{name}.{kind}", None):
                ends = np.cumsum(list(parts.values()))
                for (part, size), end in zip(parts.items(), ends, strict=True):
                    block[f"{part}.{kind}"] = replace(fused, rows=np.arange(end - size, end))
