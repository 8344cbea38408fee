"""DeepSeek-V3 and R1, and Kimi-K2."""

from typing import Literal

from fastdeploy_mtp.backend import Routing
from fastdeploy_mtp.config import Count, Size
from fastdeploy_mtp.models.config import MtpSpec
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.decoder_layer import FeedForwardSpec, LayerSpec
from fastdeploy_mtp.models.layers.latent_attention import LatentAttentionSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec
from fastdeploy_mtp.models.layers.names import layer_prefix
from fastdeploy_mtp.models.rope import Rotary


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

    def mlp(self, index: int) -> FeedForwardSpec:
        if index < self.first_k_dense_replace:
            return MlpSpec(self.intermediate_size)
        scale = self.routed_scaling_factor
        return MoeSpec(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            Routing(True, self.norm_topk_prob, scale, self.n_group, self.topk_group),
            self.n_shared_experts * self.moe_intermediate_size,
            bias_name="gate.e_score_correction_bias",
        )

    def mtp(self) -> MtpSpec:
        first, count = self.num_hidden_layers, self.num_mtp_layers or self.num_nextn_predict_layers
        layer = layer_prefix(first)
        return MtpSpec(
            self.layer(first),
            layer,
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            projection=f"{layer}.eh_proj",
            norm=f"{layer}.shared_head.norm",
            prefixes=tuple(f"{layer_prefix(first + index)}." for index in range(max(1, count))),
        )


class DeepseekV3(DeepseekExperts, kw_only=True):
    MODEL_TYPE = "deepseek_v3"
    ARCHITECTURES = ("DeepseekV3ForCausalLM",)

    kv_lora_rank: Size
    q_lora_rank: Size | None = None
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    attention_bias: bool = False
    rope_interleave: bool = True

    def layer(self, index: int) -> LayerSpec:
        norm, rope, rotated = self.rms_norm(), self.rope(), self.qk_rope_head_dim
        scale = rope.sharpening(rope.mscale_all_dim) ** 2 / (self.qk_nope_head_dim + rotated) ** 0.5
        attention = LatentAttentionSpec(
            num_heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            rotary=Rotary(rope, rotated, self.rope_interleave),
            unrotated_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            score_scale=scale,
            bias=self.attention_bias,
        )
        return LayerSpec(norm, attention, norm, self.mlp(index))


class KimiK2(DeepseekV3, kw_only=True):
    MODEL_TYPE = "kimi_k2"
