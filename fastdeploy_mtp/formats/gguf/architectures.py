"""For each GGUF architecture: its keys in config.json, and what the converter did to its tensors.

A setting that GGUF does not record gets the value that llama.cpp assumes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.hparams import Hparams, read_hparams
from fastdeploy_mtp.formats.gguf.model import GgufModel
from fastdeploy_mtp.formats.gguf.rope import proportional_rope, rope_parameters, share

Settings = dict[str, Any]

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SIGMOID = 2  # as expert_gating_func
_GEMMA3_27B_LAYERS = 62


def _plain(model: GgufModel, given: Hparams) -> Settings:
    rotated = given.rope_dimension_count or given.head_dim(0)
    return {
        "rope_parameters": rope_parameters(model, given),
        "partial_rotary_factor": share(rotated, given.head_dim(0)),
    }


@dataclass(frozen=True)
class Architecture:
    model_type: str
    derive: Callable[[GgufModel, Hparams], Settings] = _plain
    keys: Mapping[str, str] = field(default_factory=dict)  # for each, the field of Hparams
    names: Mapping[str, str] = field(default_factory=dict)  # of a block's tensors, where unusual
    interleaves_qk: bool = False  # Rows i and i + D/2 of a head became neighbours.
    adds_one_to_norms: bool = False
    tiles_value_heads: bool = False  # Value head h goes with key head h mod their number.
    has_mtp_module: bool = False  # The MTP layer is under "mtp.", and not among the layers.


def _llama(model: GgufModel, given: Hparams) -> Settings:
    if given.expert_count:
        raise InputError(f"{model.path} is a Llama with experts (Mixtral), which is not supported")
    model_type = "mistral" if given.attention_sliding_window else "llama"
    return _plain(model, given) | {"model_type": model_type}


def _smollm3(model: GgufModel, given: Hparams) -> Settings:
    pattern = [int(each) for each in given.attention_rope_pattern or ()]
    return _plain(model, given) | {"no_rope_layers": pattern or None}


def _mistral3(model: GgufModel, given: Hparams) -> Settings:
    settings, all_dim = _plain(model, given), given.rope_scaling_yarn_log_multiplier
    settings["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": all_dim}
    return settings


def _phi3(model: GgufModel, given: Hparams) -> Settings:
    original = given.rope_scaling_original_context_length or given.context_length
    return _plain(model, given) | {"original_max_position_embeddings": original}


def _qwen_moe(model: GgufModel, given: Hparams) -> Settings:
    dense = [i for i in range(given.layers) if not model.has("ffn_gate_inp.weight", i)]
    return _plain(model, given) | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen_hybrid(model: GgufModel, given: Hparams) -> Settings:
    recurrent = given.attention_recurrent_layers or ()
    return _qwen_moe(model, given) | {
        "layer_types": ["linear_attention" if each else _FULL for each in recurrent] or None,
        "linear_value_head_dim": given.ssm_inner_size // given.ssm_time_step_rank,
    }


def _layer_types(given: Hparams, period: int) -> list[str]:
    return [_SLIDING if given.is_sliding(i, period) else _FULL for i in range(given.layers)]


def _gemma(given: Hparams, full_rope: Settings) -> Settings:
    return {
        "layer_types": _layer_types(given, 6),
        "final_logit_softcapping": given.final_logit_softcapping or None,
        "rope_parameters": {_FULL: full_rope, _SLIDING: {"rope_theta": given.rope_freq_base_swa}},
    }


def _gemma3(model: GgufModel, given: Hparams) -> Settings:
    is_27b = given.layers == _GEMMA3_27B_LAYERS
    scalar = given.embedding_length // given.attention_head_count if is_27b else given.head_dim(0)
    return _gemma(given, rope_parameters(model, given)) | {"query_pre_attn_scalar": scalar}


def _gemma4(model: GgufModel, given: Hparams) -> Settings:
    layers = range(given.layers)
    with_cache = layers[: given.layers - given.attention_shared_kv_layers]
    return _gemma(given, proportional_rope(model, given)) | {
        "per_layer_config": {
            str(i): {"head_dim": given.head_dim(i), "num_key_value_heads": given.kv_heads(i)}
            for i in layers
        },
        "attention_k_eq_v": any(
            model.has("attn_k.weight", i) and not model.has("attn_v.weight", i) for i in with_cache
        ),
        "use_double_wide_mlp": given.mlp_size(layers[-1]) != given.mlp_size(0),
        "enable_moe_block": bool(given.expert_count),
        "num_experts": given.expert_count or None,
        "top_k_experts": given.expert_used_count or None,
        "moe_intermediate_size": given.expert_feed_forward_length or None,
    }


def _gpt_oss(model: GgufModel, given: Hparams) -> Settings:
    rope = {"truncate": False} | rope_parameters(model, given)
    return {"rope_parameters": rope, "layer_types": _layer_types(given, 2)}


def _ernie(model: GgufModel, given: Hparams) -> Settings:
    return _plain(model, given) | {"use_bias": model.has("attn_output.bias", 0)}


def _ernie_moe(model: GgufModel, given: Hparams) -> Settings:
    shared = given.expert_shared_feed_forward_length // (given.expert_feed_forward_length or 1)
    with_experts = [i for i in range(given.layers) if model.has("ffn_gate_inp.weight", i)]
    return _ernie(model, given) | {
        "moe_layer_end_index": max(with_experts, default=-1),
        "moe_num_shared_experts": given.expert_shared_count or shared,  # Early files lack it.
    }


def _deepseek_experts(model: GgufModel, given: Hparams) -> Settings:
    has_bias = any("exp_probs_b" in name for name in model.tensors)
    if (given.expert_gating_func or _SIGMOID * has_bias) != _SIGMOID:
        raise InputError(f"{model.path} routes to experts as DeepSeek-V2, which is not supported")
    return {
        "n_group": given.expert_group_count or 1,
        "topk_group": given.expert_group_used_count or 1,
        "routed_scaling_factor": given.expert_weights_scale or 1.0,
    }


def _glm(model: GgufModel, given: Hparams) -> Settings:
    has_norm = model.has("attn_q_norm.weight", 0)
    return _plain(model, given) | _deepseek_experts(model, given) | {"use_qk_norm": has_norm}


def _deepseek(model: GgufModel, given: Hparams) -> Settings:
    # The converter stores a tenth of mscale_all_dim, and leaves out mscale, which equals it.
    mscale = round(10 * given.rope_scaling_yarn_log_multiplier, 6)
    rope = rope_parameters(model, given) | {"mscale": mscale, "mscale_all_dim": mscale}
    return _deepseek_experts(model, given) | {
        "rope_parameters": rope,
        "q_lora_rank": given.attention_q_lora_rank or None,
        "qk_nope_head_dim": given.head_dim(0) - (given.rope_dimension_count or 0),
        "v_head_dim": given.value_dim(0),
    }


_EXPERTS = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_experts_per_tok": "expert_used_count",
}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": "expert_count"}
_QWEN_HYBRID = {
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
}
_QWEN_HYBRID_MOE = {
    **_QWEN_HYBRID,
    **_QWEN_EXPERTS,
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_DEEPSEEK_EXPERTS = _EXPERTS | {
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "norm_topk_prob": "expert_weights_norm",
}
_MLA = {"kv_lora_rank": "attention_kv_lora_rank", "qk_rope_head_dim": "rope_dimension_count"}
_ERNIE_EXPERTS = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "moe_k": "expert_used_count",
    "moe_num_experts": "expert_count",
    "moe_layer_start_index": "leading_dense_block_count",
    "moe_layer_interval": "interleave_moe_layer_step",
}
_GEMMA4 = {
    "num_kv_shared_layers": "attention_shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_GPT_OSS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
_ERNIE_NAMES = {"exp_probs_b.bias": "mlp.moe_statics.e_score_correction_bias"}
_QWEN_NEXT: dict[str, Any] = {"adds_one_to_norms": True, "has_mtp_module": True}
_QWEN35: dict[str, Any] = _QWEN_NEXT | {"tiles_value_heads": True}

ARCHITECTURES = {
    "deepseek2": Architecture("deepseek_v3", _deepseek, _DEEPSEEK_EXPERTS | _MLA),
    "ernie4_5": Architecture("ernie4_5", _ernie),
    "ernie4_5-moe": Architecture("ernie4_5_moe", _ernie_moe, _ERNIE_EXPERTS, _ERNIE_NAMES),
    "gemma3": Architecture("gemma3_text", _gemma3, names=_GEMMA_NAMES, adds_one_to_norms=True),
    "gemma4": Architecture("gemma4_text", _gemma4, _GEMMA4, _GEMMA_NAMES),
    "glm4moe": Architecture("glm4_moe", _glm, _DEEPSEEK_EXPERTS),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _GPT_OSS),
    "llama": Architecture("llama", _llama, interleaves_qk=True),
    "mistral3": Architecture("ministral3", _mistral3, interleaves_qk=True),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _qwen_hybrid, _QWEN_HYBRID, **_QWEN35),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen_hybrid, _QWEN_HYBRID_MOE, **_QWEN35),
    "qwen3moe": Architecture("qwen3_moe", _qwen_moe, _QWEN_EXPERTS),
    "qwen3next": Architecture("qwen3_next", _qwen_hybrid, _QWEN_HYBRID_MOE, **_QWEN_NEXT),
    "smollm3": Architecture("smollm3", _smollm3, interleaves_qk=True),
}


def read_architecture(model: GgufModel) -> tuple[Architecture, Hparams]:
    if (kind := model.get("general.type", str, "model")) != "model":
        raise InputError(f"{model.path} holds no model: its general.type is {kind[:64]!r}")
    if (name := model.get("general.architecture", str)) not in ARCHITECTURES:
        raise InputError(
            f"{model.path}: the GGUF architecture {name[:64]!r} is not supported, only "
            + ", ".join(ARCHITECTURES)
        )
    return ARCHITECTURES[name], read_hparams(model, name)
