"""Llama 2 and 3, and SmolLM2."""

from fastdeploy_mtp.models.config import AttentionConfig
from fastdeploy_mtp.models.families.family import Family


class Llama(Family, kw_only=True):
    ARCHITECTURES = ("LlamaForCausalLM",)

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self) -> AttentionConfig:
        bias = self.attention_bias
        return self.grouped_query_attention(qkv_bias=bias, output_bias=bias, mlp_bias=self.mlp_bias)
