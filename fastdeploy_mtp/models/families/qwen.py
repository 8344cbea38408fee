"""Qwen2 and 2.5, Qwen3 and Qwen3-MoE."""

from fastdeploy_mtp.backend import Routing
from fastdeploy_mtp.models.config import AttentionConfig, Experts, Size
from fastdeploy_mtp.models.families.family import Family


class Qwen2(Family, kw_only=True):
    ARCHITECTURES = ("Qwen2ForCausalLM",)

    def attention(self) -> AttentionConfig:
        return self.grouped_query_attention(qkv_bias=True)


class Qwen3(Family, kw_only=True):
    ARCHITECTURES = ("Qwen3ForCausalLM",)

    head_dim: Size | None = 128
    attention_bias: bool = False

    def attention(self) -> AttentionConfig:
        bias = self.attention_bias
        return self.grouped_query_attention(qkv_bias=bias, output_bias=bias, qk_norm=True)


class Qwen3Moe(Qwen3, kw_only=True):
    ARCHITECTURES = ("Qwen3MoeForCausalLM",)

    head_dim: Size | None = None
    moe_intermediate_size: Size
    num_experts_per_tok: Size
    num_experts: Size = 128
    num_local_experts: Size | None = None  # The same, as transformers saves it.
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def experts(self) -> Experts:
        step = self.decoder_sparse_step
        return Experts(
            set(range(step - 1, self.num_hidden_layers, step)) - self.mlp_only_layers,
            self.num_local_experts or self.num_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            Routing(normalize=self.norm_topk_prob),
        )
