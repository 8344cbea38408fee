"""Gemma 3 and 4: most layers have a window, and each kind of layer has its own RoPE."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec

from fastdeploy_mtp.backend import Activation, Routing
from fastdeploy_mtp.config import Count, Positive, Size
from fastdeploy_mtp.formats.tensor_layout import TensorLayout
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp.models.layers.decoder_layer import FeedForwardSpec, LayerSpec
from fastdeploy_mtp.models.layers.gemma_layer import GemmaLayerSpec, MlpAndExpertsSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec
from fastdeploy_mtp.models.layers.names import layer_prefix
from fastdeploy_mtp.models.layers.norm import RMSNormSpec
from fastdeploy_mtp.models.layers.per_layer_inputs import PerLayerInputSpec, embedding_scale
from fastdeploy_mtp.models.rope import Rotary

_SLIDING, _FULL = "sliding_attention", "full_attention"


class Gemma(Family, kw_only=True):
    """Published configs leave out every key that has its default."""

    HIDDEN_ACT = "gelu_pytorch_tanh"

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_act: str = "gelu_pytorch_tanh"
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    sliding_window_pattern: Size = 6
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None

    def describe(self) -> ModelConfig:
        return dataclasses.replace(
            super().describe(),
            embedding_scale=embedding_scale(self.hidden_size),
            logit_soft_cap=self.final_logit_softcapping,
        )

    def is_sliding(self, index: int) -> bool:
        return self.is_of_type(index, _SLIDING, bool((index + 1) % self.sliding_window_pattern))

    def normed_attention(self, index: int, rotary: Rotary, score_scale: float) -> AttentionSpec:
        return self.attention(
            rotary,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=self.rms_norm(),
            score_scale=score_scale,
            window=self.sliding_window if self.is_sliding(index) else None,
        )

    def rope_settings(self) -> dict[str, Any]:
        return self.rope_settings_of(_FULL)

    def rope_settings_of(self, layer_type: str) -> dict[str, Any]:
        raise NotImplementedError


class Gemma3(Gemma, kw_only=True):
    MODEL_TYPE = "gemma3_text"
    ARCHITECTURES = ("Gemma3ForCausalLM",)
    MULTIMODAL: ClassVar[Mapping[str, str]] = {"gemma3": "Gemma3ForConditionalGeneration"}

    vocab_size: Size = 262208
    sliding_window: Count | None = 4096
    rope_theta: float = 1_000_000.0
    rope_local_base_freq: float = 10_000.0
    query_pre_attn_scalar: Positive = 256
    use_bidirectional_attention: Literal[False] = False

    def layer(self, index: int) -> LayerSpec:
        rope = self.rope(self.rope_settings_of(_SLIDING if self.is_sliding(index) else _FULL))
        rotary, norm = Rotary(rope, self.head_size), self.rms_norm()
        attention = self.normed_attention(index, rotary, self.query_pre_attn_scalar**-0.5)
        mlp = MlpSpec(self.intermediate_size, activation=Activation.GELU_TANH)
        return GemmaLayerSpec(norm, attention, norm, mlp)

    def rms_norm(self) -> RMSNormSpec:
        return RMSNormSpec(self.rms_norm_eps, offset=1)

    def rope_settings_of(self, layer_type: str) -> dict[str, Any]:
        given = self.rope_parameters.get(layer_type) or {}
        if layer_type == _FULL:
            return given | self.rope_scaling
        return {"rope_theta": self.rope_local_base_freq} | given


class _LayerConfig(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4(Gemma, kw_only=True):
    MODEL_TYPE = "gemma4_text"
    ARCHITECTURES: ClassVar[tuple[str, ...]] = ("Gemma4ForCausalLM",)
    MULTIMODAL: ClassVar[Mapping[str, str]] = {"gemma4": "Gemma4ForConditionalGeneration"}

    vocab_size: Size = 262144
    sliding_window: Count | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    # Of the layers without a window. Newer configs list them in per_layer_config instead.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _LayerConfig] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def layer(self, index: int) -> LayerSpec:
        norm, size, extra = self.rms_norm(), self.hidden_size_per_layer_input, None
        if size:
            extra = PerLayerInputSpec(size, index, self.num_hidden_layers)
        blocks = norm, self._attention(index), norm, self._mlp(index)
        return GemmaLayerSpec(*blocks, per_layer_input=extra, has_layer_scalar=True)

    def describe(self) -> ModelConfig:
        size = self.hidden_size_per_layer_input
        return dataclasses.replace(super().describe(), per_layer_input_size=size)

    def tensor_layout(self) -> TensorLayout:
        shared = "|".join(map(str, range(self._first_shared, self.num_hidden_layers)))
        renamed = {
            r"(\d)\.experts\.": r"\1.mlp.experts.",
            r"\.router\.(proj\.)?": ".mlp.gate.",
        }
        unused = rf"model\.layers\.({shared})\.self_attn\.[kv]_(proj|norm)\."
        return TensorLayout(renamed, self.gate_up(self.moe_intermediate_size or 1), unused)

    def is_sliding(self, index: int) -> bool:
        return index < self.num_hidden_layers - 1 and super().is_sliding(index)

    def rope_settings(self) -> dict[str, Any]:
        return self.rope_settings_of(_SLIDING)

    def rope_settings_of(self, layer_type: str) -> dict[str, Any]:
        full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        return self.rope_parameters.get(layer_type) or (full if layer_type == _FULL else {})

    def kv_source(self, index: int) -> str | None:
        """The last layers read the cache of the last earlier layer of their kind."""
        if index < self._first_shared:
            return None
        alike = [
            i for i in range(self._first_shared) if self.is_sliding(i) == self.is_sliding(index)
        ]
        if not alike:
            raise ValueError(f"num_kv_shared_layers leaves layer {index} no cache to read")
        return layer_prefix(alike[-1])

    @property
    def _first_shared(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _attention(self, index: int) -> AttentionSpec:
        own, is_sliding = self._layer_config(index), self.is_sliding(index)
        head_dim = own.head_dim or self.head_size
        spec = self.normed_attention(index, Rotary(None, 2), score_scale=1.0)
        return dataclasses.replace(
            spec,
            num_kv_heads=own.num_key_value_heads or spec.num_kv_heads,
            head_dim=head_dim,
            rotary=self._rotary(self.rope_settings_of(_SLIDING if is_sliding else _FULL), head_dim),
            has_v_norm=True,
            k_eq_v=self.attention_k_eq_v and not is_sliding,
            kv_source=self.kv_source(index),
        )

    def _layer_config(self, index: int) -> _LayerConfig:
        if self.per_layer_config is not None:
            listed = {int(key): each for key, each in self.per_layer_config.items()}
            return listed.get(index, _LayerConfig())
        if self.is_sliding(index):
            return _LayerConfig()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _LayerConfig(self.global_head_dim, kv_heads)

    def _rotary(self, settings: dict[str, Any], head_dim: int) -> Rotary:
        if settings.get("rope_type") != "proportional":
            return Rotary(self.rope(settings), head_dim)
        # Only the first of a whole head's frequencies turn: those of a shorter head and lower base.
        dim = 2 * int(settings.get("partial_rotary_factor", 1) * head_dim // 2)
        rope = self.rope(settings | {"rope_type": "linear"})
        rope = dataclasses.replace(rope, rope_theta=rope.rope_theta ** (dim / head_dim))
        return Rotary(rope, dim, spans_head=True)

    def _mlp(self, index: int) -> FeedForwardSpec:
        is_wide = self.use_double_wide_mlp and index >= self._first_shared
        mlp = MlpSpec(self.intermediate_size * (1 + is_wide), activation=Activation.GELU_TANH)
        if not self.enable_moe_block:
            return mlp
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise KeyError("num_experts, top_k_experts or moe_intermediate_size")
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        experts = MoeSpec(*sizes, Routing(), activation=mlp.activation, has_router_scales=True)
        return MlpAndExpertsSpec(mlp, experts, self.rms_norm())


class Gemma4Unified(Gemma4, kw_only=True):
    MODEL_TYPE = "gemma4_unified_text"
    ARCHITECTURES = ("Gemma4UnifiedForCausalLM",)
    MULTIMODAL: ClassVar[Mapping[str, str]] = {
        "gemma4_unified": "Gemma4UnifiedForConditionalGeneration"
    }

    max_position_embeddings: Size = 262144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Count = 0
