"""Writes tiny GGUF models, with a tokenizer and in any type that the gguf package can make."""

import gguf
import numpy as np
from tokenizers import pre_tokenizers

from tests import tiny

CONFIG = tiny.CONFIGS["llama"] | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
}
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<pad>", "<s>", "</s>"]
TOKENS[TOKENS.index("ø")] = "ab"  # in place of a byte that UTF-8 never uses
METADATA = {
    "general.architecture": "llama",
    "llama.block_count": 2,
    "llama.context_length": 512,
    "llama.embedding_length": 64,
    "llama.feed_forward_length": 96,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 256 + [3] * 3,
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 257,
    "tokenizer.ggml.eos_token_id": 258,
    "tokenizer.chat_template": tiny.TEMPLATE,
}


def make_tensors():
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, values in tiny.make_weights(CONFIG).items():
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(-1, 64)
        tensors[names.get_name(name, [".weight"])] = values.astype(np.float32)
    return tensors


def write_gguf(path, changes=None, kind="Q8_0", tensors=None, tensors_per_part=0):
    """A change to None leaves that key or tensor out. Returns the first part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = METADATA | (changes or {})
    architecture = metadata.pop("general.architecture")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (make_tensors() | (tensors or {})).items():
        if values is not None:
            own = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
