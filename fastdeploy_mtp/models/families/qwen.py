"""Qwen2 and 2.5, Qwen3 and Qwen3-MoE, and the language models of Qwen3-VL."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from fastdeploy_mtp.backend import Routing
from fastdeploy_mtp.config import Count, Size
from fastdeploy_mtp.formats.tensor_layout import TensorLayout
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.decoder_layer import FeedForwardSpec, LayerSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec


class Qwen(Family, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Count = 28  # Despite the name, these first layers have no window.

    def window_of(self, index: int) -> int | None:
        window = self.window(index, index >= self.max_window_layers)
        return window if self.use_sliding_window else None


class Qwen2(Qwen, kw_only=True):
    MODEL_TYPE = "qwen2"
    ARCHITECTURES = ("Qwen2ForCausalLM",)

    def layer(self, index: int) -> LayerSpec:
        return self.layer_with(self.window_of(index))

    def layer_with(self, window: int | None) -> LayerSpec:
        norm, attention = (
            self.rms_norm(),
            self.attention(self.rotary(), qkv_bias=True, window=window),
        )
        return LayerSpec(norm, attention, norm, MlpSpec(self.intermediate_size))


class Qwen3(Qwen, kw_only=True):
    MODEL_TYPE = "qwen3"
    ARCHITECTURES: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM",)

    head_dim: Size | None = 128
    attention_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        norm, bias = self.rms_norm(), self.attention_bias
        attention = self.attention(
            self.rotary(),
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=norm,
            window=self.window_of(index),
        )
        return LayerSpec(norm, attention, norm, self.mlp(index))

    def mlp(self, index: int) -> FeedForwardSpec:
        return MlpSpec(self.intermediate_size)


class Qwen3Moe(Qwen3, kw_only=True):
    MODEL_TYPE = "qwen3_moe"
    ARCHITECTURES = ("Qwen3MoeForCausalLM",)

    head_dim: Size | None = None
    moe_intermediate_size: Size
    num_experts_per_tok: Size
    num_experts: Size = 128
    num_local_experts: Size | None = None  # The same, as transformers saves it.
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def window_of(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def tensor_layout(self) -> TensorLayout:
        return TensorLayout(fused=self.gate_up(self.moe_intermediate_size))

    def mlp(self, index: int) -> FeedForwardSpec:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return MlpSpec(self.intermediate_size)
        return MoeSpec(
            self.num_local_experts or self.num_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            Routing(normalize=self.norm_topk_prob),
        )


class Qwen3Vl(Qwen3, kw_only=True):
    MODEL_TYPE = "qwen3_vl_text"
    ARCHITECTURES = ("Qwen3VLForConditionalGeneration",)
    MULTIMODAL: ClassVar[Mapping[str, str]] = {"qwen3_vl": "Qwen3VLForConditionalGeneration"}

    rope_theta: float = 500_000.0


class Qwen3VlMoe(Qwen3Moe, kw_only=True):
    MODEL_TYPE = "qwen3_vl_moe_text"
    ARCHITECTURES = ("Qwen3VLMoeForConditionalGeneration",)
    MULTIMODAL: ClassVar[Mapping[str, str]] = {"qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration"}

    rope_theta: float = 500_000.0
    norm_topk_prob: bool = True

    def tensor_layout(self) -> TensorLayout:
        shape = self.hidden_size, self.moe_intermediate_size
        return replace(
            super().tensor_layout(), experts_are_transposed=True, plain_expert_shape=shape
        )
