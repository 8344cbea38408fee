"""Has PaddleNLP save tiny random models in both of its formats, and records their logits.

From the project's root, in an environment with the `paddlenlp` extra:

    python -m tests.reference.record_paddlenlp
"""

import shutil

import ml_dtypes
import numpy as np
import paddle
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, Qwen2Config, Qwen2ForCausalLM

from tests import tiny

COMMON = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 258,
}


def record(name, model, as_safetensors):
    rng = np.random.RandomState(0)
    for key, value in model.state_dict().items():
        values = rng.normal("norm" in key, 0.2, value.shape)
        value.set_value(values.astype(ml_dtypes.bfloat16).astype(np.float32))
    model.eval()
    token_ids = rng.randint(0, 256, 60)
    values, columns = model(paddle.to_tensor(token_ids[None]))[0][0].topk(8)

    shutil.rmtree(folder := tiny.SAVED_MODELS / name, ignore_errors=True)
    model.to(dtype="bfloat16")
    model.save_pretrained(str(folder), safe_serialization=as_safetensors)
    np.savez_compressed(
        folder / "expected.npz",
        token_ids=token_ids.astype(np.int32),
        causal_columns=columns.numpy().astype(np.uint16),
        causal_logits=values.numpy(),
    )


@paddle.no_grad()
def main():
    fused = LlamaConfig(**COMMON, rope_scaling_type="linear", rope_scaling_factor=2.0)
    fused.fuse_attention_qkv = fused.fuse_attention_ffn = True
    record("paddlenlp-llama-fused", LlamaForCausalLM(fused), as_safetensors=True)
    tied = Qwen2Config(**COMMON, tie_word_embeddings=True)
    record("paddlenlp-qwen2-pdparams", Qwen2ForCausalLM(tied), as_safetensors=False)


if __name__ == "__main__":
    main()
