"""What all model families share. msgspec fills a family's fields from config.json."""

from typing import Annotated, Any, ClassVar

import msgspec

from fastdeploy_mtp.config import Count, Size
from fastdeploy_mtp.models.config import ModelConfig, MtpSpec
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.norm import RMSNormSpec
from fastdeploy_mtp.models.rope import Rope, Rotary
from fastdeploy_mtp.quantization.settings import parse_stored_quantization

_MAX_LAYERS = 4096


class Family(msgspec.Struct, kw_only=True):
    """A subclass adds its own keys, with transformers' defaults, and defines layer()."""

    MODEL_TYPE: ClassVar[str]
    ARCHITECTURES: ClassVar[tuple[str, ...]]
    HAS_PARTIAL_ROPE: ClassVar[bool] = False

    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=_MAX_LAYERS)]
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

    def layer(self, index: int) -> LayerSpec:
        raise NotImplementedError

    def mtp(self) -> MtpSpec | None:
        """The family's MTP layer, which a checkpoint may or may not hold."""
        return None

    def describe(self) -> ModelConfig:
        if self.hidden_act != "silu":
            raise ValueError(f"hidden_act {self.hidden_act!r} is not supported")
        for name in ("alibi", "rope_interleaved", "use_long_sequence_strategies"):
            if getattr(self, name):
                raise ValueError(f"{name} is not supported")
        layers = tuple(self.layer(index) for index in range(self.num_hidden_layers))
        context = self.max_position_embeddings
        if (rope := self.rope()).rope_type == "yarn":
            # Qwen's instructions add YaRN to the config and leave the length as it was.
            context = max(context, int(rope.original_max_position_embeddings * rope.factor))
        if self.use_sliding_window and self.sliding_window < context:
            raise ValueError("use_sliding_window is not supported")
        return ModelConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            layers=layers,
            final_norm=self.rms_norm(),
            tie_word_embeddings=self.tie_word_embeddings,
            max_position_embeddings=context,
            mtp=self.mtp(),
            declared_mtp_layers=self.num_mtp_layers or self.num_nextn_predict_layers,
            quantization=parse_stored_quantization(self.quantization_config),
        )

    def rms_norm(self) -> RMSNormSpec:
        return RMSNormSpec(self.rms_norm_eps)

    def attention(
        self,
        rotary: Rotary,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: RMSNormSpec | None = None,
        score_scale: float | None = None,
    ) -> AttentionSpec:
        """Grouped-query attention, with the numbers of heads that config.json gives."""
        return AttentionSpec(
            self.num_attention_heads,
            self.num_key_value_heads or self.num_attention_heads,
            self._head_dim(),
            rotary,
            qkv_bias,
            output_bias,
            qk_norm,
            score_scale,
        )

    def rotary(self, *, interleaved: bool = False) -> Rotary:
        share = self._rope_settings().get("partial_rotary_factor", self.partial_rotary_factor)
        if share != 1 and not self.HAS_PARTIAL_ROPE:
            raise ValueError("partial_rotary_factor is not supported for this architecture")
        return Rotary(self.rope(), int(self._head_dim() * share), interleaved)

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

    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def _rope_settings(self) -> dict[str, Any]:
        given = self.rope_parameters | self.rope_scaling
        return {key: value for key, value in given.items() if value is not None}
