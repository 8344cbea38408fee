"""Saves random LoRA adapters for the tiny checkpoints, with the logits of the unmerged model.

From the project's root, in an environment with torch, transformers 5.27 and peft 0.22:

    python -m tests.reference.record_adapters [NAME ...]
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

HERE = Path(__file__).parent
TOKENS, COLUMNS, RESIZED = 24, 12, 264
TABLES, Q = ["embed_tokens", "lm_head"], ["q_proj"]
PATTERNS = {
    "rank_pattern": {"k_proj": 1, r"layers\.1\..*_proj": 3},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 9, "proj": 50, "o_proj": 1.5},
}
# The base comes before the dot. qwen3, qwen3_5 and the Gemmas have tied tables.
ADAPTERS = {
    "qwen3.patterns": {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
    "qwen3.embedding": {"target_modules": ["embed_tokens"]},
    "qwen3.lm-head": {"target_modules": ["lm_head"]},
    "qwen3.tied-lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "qwen3.saved": {"target_modules": Q, "modules_to_save": ["embed_tokens", "input_layernorm"]},
    "qwen3.tied-saved": {
        "target_modules": Q,
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
    "qwen3.resized": {"target_modules": Q},
    "qwen3.resized-lora": {"target_modules": ["embed_tokens"]},
    "qwen3.resized-saved": {"target_modules": Q, "modules_to_save": ["lm_head"]},
    "qwen3.tokens": {"target_modules": Q, "trainable_token_indices": [258, 3, 7]},
    "qwen3.resized-tokens": {"target_modules": Q, "trainable_token_indices": [263, 3]},
    "phi3.dora": {"target_modules": ["qkv_proj", "gate_up_proj", "lm_head"], "use_dora": True},
    "phi3.tokens": {
        "target_modules": ["o_proj"],
        "trainable_token_indices": {"embed_tokens": [3], "lm_head": [258, 7]},
    },
    "qwen2-window.biases": {"target_modules": ["v_proj"], "lora_bias": True, "bias": "all"},
    "qwen3_5.fused": {"target_modules": ["q_proj", "in_proj_qkv", "in_proj_a", "qkv"]},
    "qwen3_next.fused": {"target_modules": ["in_proj_qkvz", "in_proj_ba"]},
    "gemma3.tables": {"target_modules": [*Q, *TABLES]},
    "mistral3.transposed": {"target_modules": [*Q, "linear_1"], "fan_in_fan_out": True},
    "deepseek_v3.latent": {"target_modules": ["q_b_proj", "kv_b_proj", "kv_a_proj_with_mqa"]},
}


def load_base(name):
    folder = HERE.relative_to(Path.cwd()) / "models" / name.partition(".")[0]
    is_multimodal = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    for module in model.modules():
        if hasattr(module, "embed_scale"):  # As it is when the model runs in bf16.
            module.embed_scale = module.embed_scale.bfloat16().float()
    if "resized" in name:
        model.resize_token_embeddings(RESIZED, mean_resizing=False)
    return model


def record(name):
    torch.manual_seed(0)
    folder = HERE / "adapters" / name
    shutil.rmtree(folder, ignore_errors=True)
    config = LoraConfig(r=2, lora_alpha=3, task_type="CAUSAL_LM", **ADAPTERS[name])
    model = get_peft_model(load_base(name), config)
    config.fan_in_fan_out = ADAPTERS[name].get("fan_in_fan_out", False)  # peft has reset it.
    for each in model.parameters():
        if each.requires_grad:
            each.data += 0.1 * torch.randn_like(each)
    # bf16 halves the files, and the logits are those of what was saved.
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "README.md").unlink()

    model = PeftModel.from_pretrained(load_base(name), folder).eval()
    size = model.config.get_text_config().vocab_size
    token_ids = torch.tensor([3, 7, size - 1, *torch.randint(200, (TOKENS - 3,))])
    columns = torch.randint(size, (TOKENS, COLUMNS))
    columns[:, :3] = token_ids[:3]
    with torch.no_grad():
        logits = model(input_ids=token_ids[None]).logits[0]
    np.savez_compressed(
        folder / "expected.npz",
        token_ids=token_ids.numpy().astype(np.int16),
        causal_columns=columns.numpy().astype(np.int16),
        causal_logits=logits.gather(1, columns).numpy(),
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or ADAPTERS:
        record(each)
