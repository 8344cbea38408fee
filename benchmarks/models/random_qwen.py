"""Writes random weights in the shape of Qwen3.5-4B, or of 6 of Qwen3-30B-A3B's 48 layers.

Each takes about 8.5 GB. They get SmolLM2's tokenizer, since llama.cpp's converter takes only those
that it knows.
"""

import argparse
import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from fastdeploy_mtp.loader.hub import locate

Shapes = dict[str, tuple[int, ...]]


class RandomModel(NamedTuple):
    config: dict[str, object]
    outer_shapes: Shapes
    num_layers: int
    layer_shapes: Callable[[int], Shapes]


def _attention(hidden: int, heads: int, kv_heads: int, head_dim: int, gated: bool) -> Shapes:
    return {
        "self_attn.q_proj.weight": ((1 + gated) * heads * head_dim, hidden),
        **{f"self_attn.{part}_proj.weight": (kv_heads * head_dim, hidden) for part in "kv"},
        **{f"self_attn.{part}_norm.weight": (head_dim,) for part in "qk"},
        "self_attn.o_proj.weight": (hidden, heads * head_dim),
    }


def _mlp(name: str, hidden: int, inner: int) -> Shapes:
    ups: Shapes = {f"{name}.{part}_proj.weight": (inner, hidden) for part in ("gate", "up")}
    return ups | {f"{name}.down_proj.weight": (hidden, inner)}


def _norms(hidden: int) -> Shapes:
    return {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}


def qwen3_5_4b() -> RandomModel:
    hidden, inner, layers, vocab, heads, kv_heads, head_dim = 2560, 9216, 32, 248320, 16, 4, 256
    key_heads, value_heads, dim = 16, 32, 128
    channels = (2 * key_heads + value_heads) * dim
    config = {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": dim,
        "linear_value_head_dim": dim,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
    }
    linear: Shapes = {
        "linear_attn.in_proj_qkv.weight": (channels, hidden),
        "linear_attn.in_proj_z.weight": (value_heads * dim, hidden),
        **{f"linear_attn.in_proj_{part}.weight": (value_heads, hidden) for part in "ab"},
        **{f"linear_attn.{name}": (value_heads,) for name in ("A_log", "dt_bias")},
        "linear_attn.conv1d.weight": (channels, 1, 4),
        "linear_attn.norm.weight": (dim,),
        "linear_attn.out_proj.weight": (hidden, value_heads * dim),
    }
    attention = _attention(hidden, heads, kv_heads, head_dim, gated=True)
    rest = _mlp("mlp", hidden, inner) | _norms(hidden)
    outer: Shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    return RandomModel(config, outer, layers, lambda i: (linear if i % 4 < 3 else attention) | rest)


def slice_of_qwen3_30b_a3b() -> RandomModel:
    hidden, inner, layers, vocab, heads, kv_heads, head_dim = 2048, 768, 6, 151936, 32, 4, 128
    experts = 128
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": hidden,
        "intermediate_size": 6144,
        "moe_intermediate_size": inner,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    }
    layer = _attention(hidden, heads, kv_heads, head_dim, gated=False) | _norms(hidden)
    layer["mlp.gate.weight"] = (experts, hidden)
    for index in range(experts):
        layer |= _mlp(f"mlp.experts.{index}", hidden, inner)
    outer: Shapes = {
        f"{name}.weight": (vocab, hidden) for name in ("model.embed_tokens", "lm_head")
    }
    return RandomModel(config, outer | {"model.norm.weight": (hidden,)}, layers, lambda _: layer)


MODELS = {"Qwen3.5-4B": qwen3_5_4b, "Qwen3-30B-A3B-slice": slice_of_qwen3_30b_a3b}


def write(model: RandomModel, folder: Path) -> None:
    """Gains are small too, so a layer adds little, and each token keeps experts of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate("HuggingFaceTB/SmolLM2-135M-Instruct") / name, folder)
    # Speed does not depend on the values, so one run of them is repeated.
    values = np.random.default_rng(0).normal(0, 0.02, 9_999_991).astype(ml_dtypes.bfloat16)
    shards = [model.outer_shapes] + [
        {f"model.layers.{i}.{name}": shape for name, shape in model.layer_shapes(i).items()}
        for i in range(model.num_layers)
    ]
    files: dict[str, str] = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        values = np.roll(values, 12_345)
        tensors = {
            name: np.resize(values[: math.prod(shape)], shape) for name, shape in shapes.items()
        }
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a folder for each model")
    for name, model in MODELS.items():
        write(model(), parser.parse_args().folder / name)


if __name__ == "__main__":
    main()
