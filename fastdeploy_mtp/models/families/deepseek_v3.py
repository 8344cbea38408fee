"""DeepSeek-V3 and R1."""

from typing import Literal

from fastdeploy_mtp.backend import Routing
from fastdeploy_mtp.models.config import (
    AttentionConfig,
    Count,
    Experts,
    HeadLayout,
    LayerShape,
    LowRank,
    Size,
    layer_prefix,
)
from fastdeploy_mtp.models.families.family import Family


class DeepseekExperts(Family, kw_only=True):
    """The experts and the MTP layer, which GLM shares."""

    moe_intermediate_size: Size
    n_routed_experts: Size
    num_experts_per_tok: Size
    n_shared_experts: Count = 1
    n_group: Size = 8
    topk_group: Size = 4
    first_k_dense_replace: Count = 3
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def experts(self) -> Experts:
        scale = self.routed_scaling_factor
        return Experts(
            range(self.first_k_dense_replace, self.num_hidden_layers),
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            Routing(True, self.norm_topk_prob, scale, self.n_group, self.topk_group),
            self.n_shared_experts,
            bias_name="gate.e_score_correction_bias",
        )

    def native_head(self) -> HeadLayout:
        first, count = self.num_hidden_layers, self.num_mtp_layers or self.num_nextn_predict_layers
        layer = layer_prefix(first)
        return HeadLayout(
            layer,
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            projection=f"{layer}.eh_proj",
            norm=f"{layer}.shared_head.norm",
            all_layers=tuple(f"{layer_prefix(first + index)}." for index in range(max(1, count))),
            has_experts=first >= self.first_k_dense_replace,
        )


class DeepseekV3(DeepseekExperts, kw_only=True):
    ARCHITECTURES = ("DeepseekV3ForCausalLM",)

    kv_lora_rank: Size
    q_lora_rank: Size | None = None
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    attention_bias: bool = False
    rope_interleave: bool = True

    def attention(self) -> AttentionConfig:
        rope, rotated = self.rope(), self.qk_rope_head_dim
        scale = rope.sharpening(rope.mscale_all_dim) ** 2 / (self.qk_nope_head_dim + rotated) ** 0.5
        shape = LayerShape(
            self.hidden_size,
            self.intermediate_size,
            self.num_attention_heads,
            num_key_value_heads=1,
            head_dim=rotated + self.kv_lora_rank,
            rms_norm_eps=self.rms_norm_eps,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        low_rank = LowRank(
            self.q_lora_rank, self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim, scale
        )
        return AttentionConfig(shape, rope, rotated, self.rope_interleave, low_rank=low_rank)
