"""Writes random weights in the shape of Qwen3.5-4B, which take 8.4 GB.

They get SmolLM2's tokenizer, since llama.cpp's converter takes only those that it knows.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from fastdeploy_mtp.loader.hub import locate

HIDDEN, INNER, LAYERS, VOCAB, HEADS, KV_HEADS, HEAD_DIM = 2560, 9216, 32, 248320, 16, 4, 256
KEY_HEADS, VALUE_HEADS, LINEAR_DIM = 16, 32, 128
CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCAB,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_key_head_dim": LINEAR_DIM,
    "linear_value_head_dim": LINEAR_DIM,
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
Shapes = dict[str, tuple[int, ...]]


def layer_shapes(index: int) -> Shapes:
    values, queries = VALUE_HEADS * LINEAR_DIM, HEADS * HEAD_DIM
    channels = 2 * KEY_HEADS * LINEAR_DIM + values
    linear: Shapes = {
        "linear_attn.in_proj_qkv.weight": (channels, HIDDEN),
        "linear_attn.in_proj_z.weight": (values, HIDDEN),
        **{f"linear_attn.in_proj_{part}.weight": (VALUE_HEADS, HIDDEN) for part in "ab"},
        **{f"linear_attn.{name}": (VALUE_HEADS,) for name in ("A_log", "dt_bias")},
        "linear_attn.conv1d.weight": (channels, 1, 4),
        "linear_attn.norm.weight": (LINEAR_DIM,),
        "linear_attn.out_proj.weight": (HIDDEN, values),
    }
    attention: Shapes = {
        "self_attn.q_proj.weight": (2 * queries, HIDDEN),
        **{f"self_attn.{part}_proj.weight": (KV_HEADS * HEAD_DIM, HIDDEN) for part in "kv"},
        **{f"self_attn.{part}_norm.weight": (HEAD_DIM,) for part in "qk"},
        "self_attn.o_proj.weight": (HIDDEN, queries),
    }
    own: Shapes = {
        **(linear if (index + 1) % 4 else attention),
        **{f"mlp.{part}_proj.weight": (INNER, HIDDEN) for part in ("gate", "up")},
        "mlp.down_proj.weight": (HIDDEN, INNER),
        **{f"{name}_layernorm.weight": (HIDDEN,) for name in ("input", "post_attention")},
    }
    return {f"model.layers.{index}.{name}": shape for name, shape in own.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate("HuggingFaceTB/SmolLM2-135M-Instruct") / name, folder)
    # Speed does not depend on the values, so one run of them is repeated.
    values = np.random.default_rng(0).normal(0, 0.02, 9_999_991).astype(ml_dtypes.bfloat16)
    outer: Shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "model.norm.weight": (HIDDEN,)}
    files: dict[str, str] = {}
    for index, shapes in enumerate([outer, *map(layer_shapes, range(LAYERS))]):
        file = f"model-{index + 1:05}-of-{LAYERS + 1:05}.safetensors"
        values = np.roll(values, 12_345)
        tensors = {n: np.resize(values, math.prod(s)).reshape(s) for n, s in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


if __name__ == "__main__":
    main()
