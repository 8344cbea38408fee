"""Has transformers save a tiny random model of each family, and records its logits and drafts.

From the project's root, in an environment with torch, transformers 5.27 and ml-dtypes:

    python -m tests.reference.record_families [FAMILY ...]
"""

import json
import shutil
import sys

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests import tiny

HIDDEN, LAYERS, TOP = 40, 2, 8
COMMON = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": 44,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 257,
    "eos_token_id": 258,
    "pad_token_id": 256,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"moe_intermediate_size": 10, "num_experts_per_tok": 3}
DEEPSEEK = {**EXPERTS, "n_routed_experts": 8, "first_k_dense_replace": 1, "num_mtp_layers": 1}
LATENT = {"kv_lora_rank": 18, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 6}
LATENT |= {"num_key_value_heads": 4, "n_group": 4, "topk_group": 2}
FAMILIES = {
    "deepseek_v3": {
        **DEEPSEEK,
        **LATENT,
        "q_lora_rank": 22,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
    },
    "deepseek_v3-full-queries": {
        **DEEPSEEK,
        **LATENT,
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
        "norm_topk_prob": False,
        "tie_word_embeddings": True,
    },
    "ernie4_5": {"head_dim": 12, "use_bias": True},
    "ernie4_5_moe": {
        "moe_intermediate_size": 10,
        "moe_num_experts": 6,
        "moe_k": 2,
        "num_mtp_layers": 1,
    },
    "glm4_moe": {**DEEPSEEK, "head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    "mimo": {},
    "qwen3": {"head_dim": 16, "rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3_moe": {
        **EXPERTS,
        "head_dim": 12,
        "num_experts": 6,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
    },
    "smollm3": {"no_rope_layer_interval": 2},
}

# transformers saves no MTP layer. Each is shaped as a layer of the target, and has these additions:
# three norms and a projection. ERNIE's third norm is the target's.
_LAST, _MIMO = f"model.layers.{LAYERS}", "model.mtp_layers.0"
_DEEPSEEK = 1, _LAST, [f"{_LAST}.{n}" for n in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
_MIMO_PARTS = "token_layernorm", "hidden_layernorm", "final_layernorm", "input_proj"
_ERNIE_PARTS = "emb_norm", "hidden_norm", "linear_proj"
MTP_LAYERS = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "ernie4_5_moe": (0, "model.mtp_block.0", [f"model.mtp_{name}.0" for name in _ERNIE_PARTS]),
    "mimo": (0, _MIMO, [f"{_MIMO}.{name}" for name in _MIMO_PARTS]),
}


def random_tensor(name, shape):
    if "norm" in name:
        values = 1 + 0.2 * torch.randn(shape)
    elif name.endswith("bias") or "embed" in name or "lm_head" in name:
        values = 0.2 * torch.randn(shape)
    else:
        values = torch.randn(shape) / shape[-1] ** 0.5
    return values.to(torch.bfloat16)


def save(folder, name):
    model_type = name.partition("-")[0].replace("mimo", "qwen2")
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **COMMON | FAMILIES[name])
    )
    for key, value in model.state_dict().items():
        value.copy_(random_tensor(key, value.shape))
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if name not in MTP_LAYERS:
        return
    like, prefix, additions = MTP_LAYERS[name]
    saved = load_file((folder / "model.safetensors").rename(folder / "model-main.safetensors"))
    shapes = {
        key.replace(f"model.layers.{like}", prefix): value.shape
        for key, value in saved.items()
        if key.startswith(f"model.layers.{like}.")
    }
    shapes |= {f"{each}.weight": (HIDDEN,) for each in additions}
    shapes[f"{additions[-1]}.weight"] = HIDDEN, 2 * HIDDEN
    save_file(
        {key: random_tensor(key, shape) for key, shape in shapes.items()},
        folder / "model-mtp.safetensors",
    )
    files = dict.fromkeys(saved, "model-main.safetensors") | dict.fromkeys(
        shapes, "model-mtp.safetensors"
    )
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )


def draft_states(model, token_ids):
    model._keys_to_ignore_on_load_unexpected = [rf"layers\.{LAYERS}\.", "mtp"]
    positions = torch.arange(1, token_ids.shape[1])[None]
    hidden = model.model(token_ids[:, :-1]).last_hidden_state
    head = MtpModel.from_pretrained(model)
    return head.forward_layer(0, hidden, positions, None, input_ids=token_ids[:, 1:])


def mimo_draft_states(model, token_ids, folder):
    """transformers lacks MiMo, so its MTP layer is put together around a Qwen2 layer."""
    stored = load_file(folder / "model-mtp.safetensors")
    own = {key.removeprefix(f"{_MIMO}."): value.float() for key, value in stored.items()}

    def norm(x, name):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + model.config.rms_norm_eps)
        return x * scale * own.pop(f"{name}.weight")

    model.model.norm = torch.nn.Identity()
    hidden = norm(model.model(token_ids[:, :-1]).last_hidden_state, "hidden_layernorm")
    tokens = norm(model.model.embed_tokens(token_ids[:, 1:]), "token_layernorm")
    projected = torch.cat([hidden, tokens], -1) @ own.pop("input_proj.weight").T
    model.model.layers = model.model.layers[:1]
    model.model.layers[0].load_state_dict({k: v for k, v in own.items() if "final" not in k})
    return norm(model.model(inputs_embeds=projected).last_hidden_state, "final_layernorm")


def top(logits, name):
    best = logits[0].topk(TOP)
    return {
        f"{name}_columns": best.indices.numpy().astype(np.uint16),
        f"{name}_logits": best.values.numpy(),
    }


@torch.no_grad()
def main():
    for name in sys.argv[1:] or FAMILIES:
        torch.manual_seed(0)
        shutil.rmtree(folder := tiny.SAVED_MODELS / name, ignore_errors=True)
        save(folder, name)
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        token_ids = torch.randint(256, (1, 140))
        arrays = {"token_ids": token_ids[0].int().numpy(), **top(model(token_ids).logits, "causal")}
        if name == "mimo":
            arrays |= top(model.lm_head(mimo_draft_states(model, token_ids, folder)), "draft")
            config = json.loads((folder / "config.json").read_text())
            config |= {"model_type": "mimo", "architectures": ["MiMoForCausalLM"]}
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        elif name in MTP_LAYERS:
            arrays |= top(model.lm_head(draft_states(model, token_ids)), "draft")
        np.savez_compressed(folder / "expected.npz", **arrays)


if __name__ == "__main__":
    main()
