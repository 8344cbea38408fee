"""Like record_families.py, for the families with windows, recurrent layers or a vision tower.

From the project's root, in an environment with torch, transformers 5.27 and ml-dtypes:

    python -m tests.reference.record_newer_families [NAME ...]
"""

import copy
import json
import shutil
import sys

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import tiny
from tests.reference.qwen_mtp import QwenMtp
from tests.reference.record_families import COMMON, HIDDEN, YARN, random_tensor, top

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
WINDOW = {"sliding_window": 21}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 1]}}
QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,
    "shared_expert_intermediate_size": 14,
}
GEMMA3 = {**WINDOW, "head_dim": 12, "layer_types": [SLIDING, FULL], "query_pre_attn_scalar": 17}
GEMMA4 = {
    **WINDOW,
    "head_dim": 12,
    "global_head_dim": 24,
    "layer_types": [SLIDING, FULL],
    "final_logit_softcapping": 3.0,
}
K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GPT_OSS = {
    **WINDOW,
    "head_dim": 12,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 22,
    "rope_parameters": YARN | {"truncate": False},
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.6,
    "short_factor": [1.0, 1.3, 1.9],
    "long_factor": [1.5, 4.0, 9.0],
}
TOWER = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
# By name: the text model's settings, and the vision tower's if the folder is multimodal.
MODELS = {
    "qwen3_5": (
        {**HYBRID, **MROPE, "tie_word_embeddings": True},
        {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 2}
        | {"out_hidden_size": HIDDEN, "num_position_embeddings": 4},
    ),
    "qwen3_5_text-outliers": ({**HYBRID, **MROPE}, None),
    "qwen3_5_moe_text": ({**HYBRID, **MROPE, **QWEN_EXPERTS}, None),
    "qwen3_next": ({**HYBRID, **QWEN_EXPERTS, "mlp_only_layers": [1]}, None),
    "gemma3": (
        GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        TOWER | {"image_size": 4, "patch_size": 2},
    ),
    "gemma3_text-outliers": (GEMMA3 | {"tie_word_embeddings": False}, None),
    "gemma4": (
        {
            **GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "intermediate_size": 22,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 6,
            "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
        },
        TOWER
        | {"num_key_value_heads": 1, "head_dim": 4, "patch_size": 2, "position_embedding_size": 4},
    ),
    "gemma4_text-moe": (
        {**GEMMA4, **K_EQ_V, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 10},
        None,
    ),
    "gemma4_unified_text": ({**GEMMA4, **K_EQ_V}, None),
    "gpt_oss": (GPT_OSS, None),
    "gpt_oss-mxfp4": (GPT_OSS | {"hidden_size": 32, "intermediate_size": 96}, None),
    "gpt_oss-outliers": (GPT_OSS, None),
    "mistral": ({**WINDOW, "head_dim": 12}, None),
    "mistral3": (
        {
            "model_type": "ministral3",
            "head_dim": 12,
            "rope_parameters": YARN
            | {"llama_4_scaling_beta": 0.6, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
        TOWER | {"model_type": "pixtral", "image_size": 4, "patch_size": 2, "head_dim": 4},
    ),
    "phi3": ({"original_max_position_embeddings": 128, "rope_parameters": LONGROPE}, None),
    "qwen2-window": ({**WINDOW, "use_sliding_window": True, "max_window_layers": 1}, None),
}
WITH_MTP = ("qwen3_5", "qwen3_5_moe_text", "qwen3_next")
# Real models have a few channels far above the rest, and Gemma's residual outgrows fp16.
OUTLIERS, OUTLIER_FACTOR, RESIDUAL_FACTOR = [3, 29], 16, 2**14


def randomize(model):
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        if hasattr(module, "layer_scalar"):
            own["layer_scalar"] = module.layer_scalar
        for key, value in own.items():
            if "RMSNorm" in type(module).__name__:
                value.copy_(random_tensor("norm", value.shape) - gain_offset(module))
            elif key in ("scale", "per_expert_scale", "layer_scalar"):
                value.copy_(random_tensor("norm", value.shape))
            elif key in ("A_log", "dt_bias"):  # Some heads remember hundreds of tokens.
                value.copy_((1.5 * torch.randn(value.shape) - 1.5).bfloat16())
            elif key == "sinks":
                value.copy_((2 + 2 * torch.randn(value.shape)).bfloat16())
            elif type(module).__name__ == "GptOssExperts" and key == "gate_up_proj":
                value.copy_((0.5 * torch.randn(value.shape)).bfloat16())  # It reaches the clamps.
            elif type(module).__name__ == "GptOssExperts" and key == "down_proj":
                value.copy_((0.02 * torch.randn(value.shape)).bfloat16())
            else:
                is_table = isinstance(module, torch.nn.Embedding) or len(value) == tiny.VOCAB_SIZE
                value.copy_(random_tensor("embed" if is_table else key, value.shape))
    for key, value in model.named_parameters():
        if "Gemma4" in type(model).__name__ and "q_norm" in key:
            value /= 4  # Its attention scores have no other scale.


def gain_offset(norm):
    kind = type(norm).__name__
    return float(kind.startswith(("Qwen3", "Gemma3")) and "Gated" not in kind)


def add_outliers(model):
    """The channels stay large through the norms, and the matrices that read them make up for it."""
    is_gemma, table = "Gemma" in type(model).__name__, model.model.embed_tokens.weight
    table *= 1 if is_gemma else 5
    table[:, OUTLIERS] = table.std() * OUTLIER_FACTOR * (1 + 0.1 * torch.randn(len(table), 2))
    table *= RESIDUAL_FACTOR
    for name, module in model.named_modules():
        word, offset = name.rpartition(".")[2], gain_offset(module)
        if is_gemma and word.startswith("post_"):
            module.weight.copy_((module.weight + offset) * RESIDUAL_FACTOR - offset)
        elif word.endswith("layernorm") or name == "model.norm":
            module.weight.copy_((module.weight + offset) * 2.5 - offset)
        elif word == "experts":
            module.gate_up_proj[:, OUTLIERS] /= OUTLIER_FACTOR
            module.down_proj *= RESIDUAL_FACTOR
            module.down_proj_bias *= RESIDUAL_FACTOR
        elif word in ("o_proj", "out_proj", "down_proj"):
            for value in module.parameters():
                value *= 1 if is_gemma else RESIDUAL_FACTOR
        elif isinstance(module, torch.nn.Linear) or word == "router":
            module.weight[:, OUTLIERS] /= OUTLIER_FACTOR


def create(name):
    model_type, (text, tower) = name.partition("-")[0], copy.deepcopy(MODELS[name])
    text = COMMON | text
    if not tower:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **text))
    options = {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 4}
    if model_type == "qwen3_5":
        options["tie_word_embeddings"] = True
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **options))


def load(folder, kind):
    model = kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    for module in model.modules():
        if hasattr(module, "embed_scale"):  # As it is when the model runs in bf16.
            module.embed_scale = module.embed_scale.bfloat16().float()
    return model


def pack_experts(model, folder):
    """Random MXFP4 codes go into the folder, and what transformers makes of them into the model."""
    tensors = load_file(folder / "model.safetensors")
    for name, value in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            shape, least = (experts, outputs, inputs // 32), 122 if "gate" in name else 116
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(least, least + 4, shape, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            value.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def mtp_logits(model, token_ids, folder):
    text = getattr(model.model, "language_model", model.model)
    randomize(head := QwenMtp(text))
    head.save_into(folder)
    hidden = text(token_ids[:, :-1]).last_hidden_state
    return model.lm_head(head(text.embed_tokens(token_ids[:, 1:]), hidden))


def assistant_logits(model, token_ids, folder):
    """After each prefix: those of the first draft, and those that follow the likeliest draft."""
    text = COMMON | GEMMA4 | {"hidden_size": 28, "num_attention_heads": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = AutoConfig.for_model("gemma4_assistant", text_config=text, backbone_hidden_size=HIDDEN)
    randomize(assistant := AutoModelForCausalLM.from_config(config))
    assistant.to(torch.bfloat16).save_pretrained(folder / "assistant")
    (folder / "assistant/generation_config.json").unlink()
    assistant, target = load(folder / "assistant", AutoModelForCausalLM), model.model.language_model
    logits = [[], []]
    for length in range(1, token_ids.shape[1]):
        seen = target(token_ids[:, :length], return_shared_kv_states=True, use_cache=False)
        hidden, token = seen.last_hidden_state[:, -1:], token_ids[:, length : length + 1]
        for depth in logits:
            drafted = assistant(
                inputs_embeds=torch.cat([target.embed_tokens(token), hidden], -1),
                position_ids=torch.tensor([[length]]),
                shared_kv_states=seen.shared_kv_states,
            )
            hidden, token = drafted.last_hidden_state, drafted.logits.argmax(-1)
            depth.append(drafted.logits)
    return [torch.cat(depth, 1) for depth in logits]


@torch.no_grad()
def main():
    for name in sys.argv[1:] or MODELS:
        torch.manual_seed(0)
        shutil.rmtree(folder := tiny.SAVED_MODELS / name, ignore_errors=True)
        randomize(model := create(name))
        if name.endswith("outliers"):
            add_outliers(model)
        model.to(torch.bfloat16).save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        model = load(
            folder, AutoModelForImageTextToText if MODELS[name][1] else AutoModelForCausalLM
        )
        if name.endswith("mxfp4"):
            pack_experts(model, folder)
        token_ids = torch.randint(256, (1, 140))
        arrays = {"token_ids": token_ids[0].int().numpy()}
        if name == "phi3":  # Within the original context, it takes the short factors.
            arrays |= top(model(token_ids[:, :100]).logits, "short")
        output = model(token_ids, output_hidden_states=True)
        arrays |= top(output.logits, "causal")
        assert not name.endswith("outliers") or output.hidden_states[1].abs().max() > 2**17
        if name in WITH_MTP:
            arrays |= top(mtp_logits(model, token_ids, folder), "draft")
        if name == "gemma4":
            first, second = assistant_logits(model, token_ids, folder)
            arrays |= top(first, "draft") | top(second, "second_draft")
        np.savez_compressed(folder / "expected.npz", **arrays)


if __name__ == "__main__":
    main()
