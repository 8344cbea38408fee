"""What all model families share. msgspec fills a family's fields from config.json."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from fastdeploy_mtp.config import Count, Positive, Size
from fastdeploy_mtp.formats.tensor_layout import Fusion, TensorLayout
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
    # The model_type and architecture of each config that may hold this one as its text_config.
    MULTIMODAL: ClassVar[Mapping[str, str]] = {}
    HAS_PARTIAL_ROPE: ClassVar[bool] = False
    HIDDEN_ACT: ClassVar[str] = "silu"

    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=_MAX_LAYERS)]
    vocab_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] = msgspec.field(default_factory=dict)
    num_nextn_predict_layers: Count = 0
    num_mtp_layers: Count = 0  # the same, as transformers saves it
    layer_types: tuple[str, ...] | None = None
    sliding_window: Count | None = None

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

    def layer(self, index: int) -> LayerSpec:
        raise NotImplementedError

    def mtp(self) -> MtpSpec | None:
        """The family's MTP layer, which a checkpoint may or may not hold."""
        return None

    def tensor_layout(self) -> TensorLayout:
        """How its checkpoints differ from the names that the layers read."""
        return TensorLayout()

    def describe(self) -> ModelConfig:
        if self.hidden_act != self.HIDDEN_ACT:
            raise ValueError(f"hidden_act {self.hidden_act!r} is not supported")
        for name in ("alibi", "rope_interleaved", "use_long_sequence_strategies"):
            if getattr(self, name):
                raise ValueError(f"{name} is not supported")
        layers = tuple(self.layer(index) for index in range(self.num_hidden_layers))
        context = self.max_position_embeddings
        if (rope := self.rope()).rope_type == "yarn":
            # Qwen's instructions add YaRN to the config and leave the length as it was.
            context = max(context, int(rope.original_max_position_embeddings * rope.factor))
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
            tensor_layout=self.tensor_layout(),
        )

    def is_of_type(self, index: int, layer_type: str, by_default: bool) -> bool:
        """For a family whose layers are either of this type or full attention."""
        if self.layer_types is None:
            return by_default
        known = {layer_type, "full_attention"}
        if len(self.layer_types) < self.num_hidden_layers or not known >= set(self.layer_types):
            raise ValueError(f"layer_types needs {' or '.join(sorted(known))} for each layer")
        return self.layer_types[index] == layer_type

    def window(self, index: int, by_default: bool) -> int | None:
        is_sliding = self.is_of_type(index, "sliding_attention", by_default)
        return self.sliding_window if is_sliding else None

    def gate_up(self, size: int, groups: int = 1) -> dict[str, Fusion]:
        return {"gate_up_proj": Fusion({"gate_proj": size, "up_proj": size}, groups)}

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
        window: int | None = None,
    ) -> AttentionSpec:
        """Grouped-query attention, with the numbers of heads that config.json gives."""
        return AttentionSpec(
            self.num_attention_heads,
            self.num_key_value_heads or self.num_attention_heads,
            self.head_size,
            rotary,
            qkv_bias,
            output_bias,
            qk_norm,
            score_scale,
            window or None,
        )

    def rotary(self, *, interleaved: bool = False) -> Rotary:
        share = self.rope_settings().get("partial_rotary_factor", self.partial_rotary_factor)
        if share != 1 and not self.HAS_PARTIAL_ROPE:
            raise ValueError("partial_rotary_factor is not supported for this architecture")
        return Rotary(self.rope(), int(self.head_size * share), interleaved)

    def rope(self, settings: dict[str, Any] | None = None) -> Rope:
        given = _without_nulls(self.rope_settings() if settings is None else settings)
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

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def rope_settings(self) -> dict[str, Any]:
        return _without_nulls(self.rope_parameters | self.rope_scaling)


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
