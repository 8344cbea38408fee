"""Mistral and Ministral 3: Llama with an optional window. Their vision wrapper is `mistral3`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fastdeploy_mtp.config import Count, Positive, Size
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec


class Mistral(Family, kw_only=True):
    MODEL_TYPE = "mistral"
    ARCHITECTURES: ClassVar[tuple[str, ...]] = ("MistralForCausalLM", "MinistralForCausalLM")
    MULTIMODAL: ClassVar[Mapping[str, str]] = {"mistral3": "Mistral3ForConditionalGeneration"}

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Count | None = 4096

    def layer(self, index: int) -> LayerSpec:
        norm = self.rms_norm()
        attention = self.attention(self.rotary(), window=self.window(index, by_default=True))
        return LayerSpec(norm, attention, norm, MlpSpec(self.intermediate_size))


class Ministral(Mistral, kw_only=True):
    MODEL_TYPE = "ministral"
    ARCHITECTURES = ("MinistralForCausalLM",)


class Ministral3(Mistral, kw_only=True):
    MODEL_TYPE = "ministral3"
    ARCHITECTURES = ("Ministral3ForCausalLM",)
    MULTIMODAL = Mistral.MULTIMODAL

    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def rope_settings(self) -> dict[str, Any]:
        if not (given := super().rope_settings()):
            raise KeyError("rope_parameters")
        return given
