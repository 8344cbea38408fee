"""The keys of config.json that all families share. A family adds its own, with its defaults."""

from typing import Any, ClassVar

import msgspec

from fastdeploy_mtp.models.config import (
    AttentionConfig,
    Count,
    Experts,
    HeadLayout,
    LayerShape,
    ModelConfig,
    Size,
)
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.quantization.settings import parse_stored_quantization


class Family(msgspec.Struct, kw_only=True):
    ARCHITECTURES: ClassVar[tuple[str, ...]]
    HAS_PARTIAL_ROPE: ClassVar[bool] = False

    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_hidden_layers: Size
    vocab_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] = msgspec.field(default_factory=dict)
    num_nextn_predict_layers: Count = 0
    num_mtp_layers: Count = 0  # the same, as transformers saves it

    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    original_max_position_embeddings: Size | None = None
    rope_parameters: dict[str, Any] = msgspec.field(default_factory=dict)
    rope_scaling: dict[str, Any] = msgspec.field(default_factory=dict)
    rope_scaling_type: str = "default"  # PaddleNLP's
    rope_scaling_factor: float = 1.0

    # Only to be refused.
    hidden_act: str = "silu"
    alibi: bool = False
    rope_interleaved: bool = False
    use_long_sequence_strategies: bool = False
    use_sliding_window: bool = False
    sliding_window: int = 0

    def attention(self) -> AttentionConfig:
        raise NotImplementedError

    def experts(self) -> Experts | None:
        return None

    def native_head(self) -> HeadLayout | None:
        return None

    def describe(self) -> ModelConfig:
        if self.hidden_act != "silu":
            raise ValueError(f"hidden_act {self.hidden_act!r} is not supported")
        for name in ("alibi", "rope_interleaved", "use_long_sequence_strategies"):
            if getattr(self, name):
                raise ValueError(f"{name} is not supported")
        attention, context = self.attention(), self.max_position_embeddings
        if (rope := attention.rope).rope_type == "yarn":
            # Qwen's instructions add YaRN to the config and leave the length as it was.
            context = max(context, int(rope.original_max_position_embeddings * rope.factor))
        if self.use_sliding_window and self.sliding_window < context:
            raise ValueError("use_sliding_window is not supported")
        return ModelConfig(
            attention,
            self.experts(),
            self.native_head(),
            self.num_mtp_layers or self.num_nextn_predict_layers,
            parse_stored_quantization(self.quantization_config),
            self.num_hidden_layers,
            self.vocab_size,
            context,
            self.tie_word_embeddings,
        )

    def grouped_query_attention(
        self,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        mlp_bias: bool = False,
        interleaved: bool = False,
        qk_norm: bool = False,
    ) -> AttentionConfig:
        shape = LayerShape(
            self.hidden_size,
            self.intermediate_size,
            self.num_attention_heads,
            self.num_key_value_heads or self.num_attention_heads,
            self.head_dim or self.hidden_size // self.num_attention_heads,
            self.rms_norm_eps,
            qkv_bias,
            output_bias,
            mlp_bias,
        )
        share = self._rope_settings().get("partial_rotary_factor", self.partial_rotary_factor)
        if share != 1 and not self.HAS_PARTIAL_ROPE:
            raise ValueError("partial_rotary_factor is not supported for this architecture")
        return AttentionConfig(
            shape, self.rope(), int(shape.head_dim * share), interleaved, qk_norm
        )

    def rope(self) -> Rope:
        given = self._rope_settings()
        kind = given.get("type") or given.get("rope_type", self.rope_scaling_type)
        defaults = {
            "rope_theta": self.rope_theta,
            "factor": self.rope_scaling_factor,
            "original_max_position_embeddings": self.original_max_position_embeddings
            or self.max_position_embeddings,
        }
        if kind == "yarn" and "factor" not in given:
            raise ValueError("RoPE type 'yarn' needs a factor")
        return msgspec.convert({**defaults, **given, "rope_type": kind}, Rope)

    def _rope_settings(self) -> dict[str, Any]:
        given = self.rope_parameters | self.rope_scaling
        return {key: value for key, value in given.items() if value is not None}
