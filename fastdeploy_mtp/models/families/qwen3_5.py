"""Qwen3-Next and Qwen3.5 to 3.8: three layers in four are Gated DeltaNet, the others attention."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal

from fastdeploy_mtp.backend import Activation, Routing, StateShape
from fastdeploy_mtp.config import Count, Size
from fastdeploy_mtp.formats.tensor_layout import Fusion, TensorLayout
from fastdeploy_mtp.models.config import ModelConfig, MtpSpec
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp.models.layers.decoder_layer import FeedForwardSpec, LayerSpec
from fastdeploy_mtp.models.layers.gated_delta import GatedDeltaSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec
from fastdeploy_mtp.models.layers.norm import RMSNormSpec


class Qwen35(Family, kw_only=True):
    MODEL_TYPE = "qwen3_5_text"
    ARCHITECTURES: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM",)
    MULTIMODAL: ClassVar[Mapping[str, str]] = {"qwen3_5": "Qwen3_5ForConditionalGeneration"}
    HAS_PARTIAL_ROPE = True

    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    partial_rotary_factor: float = 0.25
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    output_gate_type: Literal["silu", "swish", "sigmoid"] = "silu"
    mtp_num_hidden_layers: Count = 0

    def layer(self, index: int) -> LayerSpec:
        by_interval = bool((index + 1) % self.full_attention_interval)
        is_linear = self.is_of_type(index, "linear_attention", by_interval)
        mixer = self._gated_delta() if is_linear else self._gated_attention()
        return LayerSpec(self.rms_norm(), mixer, self.rms_norm(), self.mlp(index))

    def mlp(self, index: int) -> FeedForwardSpec:
        return MlpSpec(self.intermediate_size)

    def mtp(self) -> MtpSpec:
        return MtpSpec(
            LayerSpec(self.rms_norm(), self._gated_attention(), self.rms_norm(), self.mlp(0)),
            "mtp.layers.0",
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            norm="mtp.norm",
            prefixes=("mtp.",),
        )

    def rms_norm(self) -> RMSNormSpec:
        return RMSNormSpec(self.rms_norm_eps, offset=1)

    def describe(self) -> ModelConfig:
        declared = self.mtp_num_hidden_layers or self.num_mtp_layers
        return dataclasses.replace(super().describe(), declared_mtp_layers=declared)

    def tensor_layout(self) -> TensorLayout:
        queries, heads = self._gated_attention().query_size, self.linear_num_value_heads
        key_heads, values = self.linear_num_key_heads, heads * self.linear_value_head_dim
        keys = key_heads * self.linear_key_head_dim
        qkv = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values}
        fused = {
            "q_proj": Fusion({"q_proj": queries, "gate_proj": queries}, self.num_attention_heads),
            "in_proj_qkv": Fusion(qkv),
            # Qwen3-Next's
            "in_proj_qkvz": Fusion(qkv | {"in_proj_z": values}, key_heads),
            "in_proj_ba": Fusion({"in_proj_b": heads, "in_proj_a": heads}, key_heads),
        }
        return TensorLayout(fused=fused)

    def _gated_attention(self) -> AttentionSpec:
        bias = self.attention_bias
        spec = self.attention(
            self.rotary(), qkv_bias=bias, output_bias=bias, qk_norm=self.rms_norm()
        )
        return dataclasses.replace(spec, has_output_gate=True)

    def _gated_delta(self) -> GatedDeltaSpec:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        dims = self.linear_key_head_dim, self.linear_value_head_dim
        gate = Activation.SIGMOID if self.output_gate_type == "sigmoid" else Activation.SILU
        shape = StateShape(*heads, *dims, self.linear_conv_kernel_dim)
        return GatedDeltaSpec(shape, self.rms_norm_eps, gate)


class Qwen35Moe(Qwen35, kw_only=True):
    MODEL_TYPE = "qwen3_5_moe_text"
    ARCHITECTURES = ("Qwen3_5MoeForCausalLM",)
    MULTIMODAL: ClassVar[Mapping[str, str]] = {"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}

    intermediate_size: Size = 5632  # Without dense layers, only a trained head has this size.
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Size = 256
    num_experts_per_tok: Size = 8

    def mlp(self, index: int) -> FeedForwardSpec:
        return self.experts(Routing())

    def experts(self, routing: Routing) -> MoeSpec:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return MoeSpec(*sizes, routing, self.shared_expert_intermediate_size, has_shared_gate=True)

    def tensor_layout(self) -> TensorLayout:
        fused = {**super().tensor_layout().fused, **self.gate_up(self.moe_intermediate_size)}
        return TensorLayout({r"\.shared_expert\.": ".shared_experts."}, fused)


class Qwen3Next(Qwen35Moe, kw_only=True):
    MODEL_TYPE = "qwen3_next"
    ARCHITECTURES = ("Qwen3NextForCausalLM",)

    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def mlp(self, index: int) -> FeedForwardSpec:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return MlpSpec(self.intermediate_size)
        return self.experts(Routing(normalize=self.norm_topk_prob))
