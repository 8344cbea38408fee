"""Tiny random models, made from a seed with NumPy alone."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
REFERENCE = Path(__file__).parent / "reference"
SAVED_MODELS = REFERENCE / "models"
VOCAB_SIZE = 259
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

# No size is a multiple of a vector, a panel or an activation group.
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 258,
}
_LLAMA = {**_COMMON, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}
CONFIGS = {
    "llama": {
        **_LLAMA,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    "llama3": {
        **_LLAMA,
        "hidden_size": 50,
        "intermediate_size": 70,
        "num_attention_heads": 2,
        "head_dim": 40,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
        "rope_theta": 5000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {
        **_COMMON,
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "hidden_size": 126,
        "intermediate_size": 90,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "tie_word_embeddings": False,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
}


def make_weights(config, seed=0):
    rng = np.random.RandomState(seed)  # Its streams are frozen, unlike default_rng's.
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    dim = config.get("head_dim", hidden // heads)
    kv = config.get("num_key_value_heads", heads) * dim
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or config["model_type"] == "qwen2"
    projections = {
        "self_attn.q_proj": (heads * dim, hidden, qkv_bias),
        "self_attn.k_proj": (kv, hidden, qkv_bias),
        "self_attn.v_proj": (kv, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, heads * dim, attention_bias),
        "mlp.gate_proj": (inner, hidden, mlp_bias),
        "mlp.up_proj": (inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    weights = {
        "model.embed_tokens.weight": rng.normal(0, 0.2, (VOCAB_SIZE, hidden)),
        "model.norm.weight": rng.normal(1, 0.2, hidden),
    }
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = rng.normal(0, 0.2, (VOCAB_SIZE, hidden))
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{prefix}.{norm}.weight"] = rng.normal(1, 0.2, hidden)
        for name, (outputs, inputs, bias) in projections.items():
            weights[f"{prefix}.{name}.weight"] = rng.normal(0, inputs**-0.5, (outputs, inputs))
            if bias:
                weights[f"{prefix}.{name}.bias"] = rng.normal(0, 0.3, outputs)
    return {name: value.astype(ml_dtypes.bfloat16) for name, value in weights.items()}


THINKER_TEMPLATE = (
    "{% if tools %}<s>system\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}</s>\n{% endfor %}"
    "<s>assistant\n{% if begin_thought or enable_thinking %}<think>\n{% endif %}"
)
THINK, END_THINK, CALL, END_CALL = range(252, 256)
LINE_BREAK = 194  # in a thinker's vocabulary


def write_model(folder, family="llama", seed=0, thinker=False, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config := CONFIGS[family] | changes))
    save_file(make_weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    return write_tokenizer(folder, thinker)


def copy_saved_model(folder, name):
    """One that transformers or PaddleNLP saved, with what it computed beside it."""
    return write_tokenizer(shutil.copytree(SAVED_MODELS / name, folder / name))


def write_tokenizer(folder, thinker=False, added=()):
    """A thinker has Qwen3's tags as tokens, in place of four bytes that UTF-8 never uses.

    `added` tokens come last, beyond the tiny models' vocabulary.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    alphabet = [piece for piece in alphabet if not (thinker and piece in "øùúû")]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"] * thinker)
    tokenizer.add_special_tokens(["<pad>", "<s>", "</s>"])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = THINKER_TEMPLATE if thinker else TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def bidirectional_offsets(length, *blocks):
    offsets = list(range(length))
    for start, end in blocks:
        offsets[start:end] = [end - 1] * (end - start)
    return offsets
