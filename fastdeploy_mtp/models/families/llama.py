"""Llama 2 and 3, SmolLM2, and the language model of SmolVLM."""

from collections.abc import Mapping
from typing import ClassVar

from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec


class Llama(Family, kw_only=True):
    MODEL_TYPE = "llama"
    ARCHITECTURES = ("LlamaForCausalLM",)
    MULTIMODAL: ClassVar[Mapping[str, str]] = {
        "idefics3": "Idefics3ForConditionalGeneration",
        "smolvlm": "SmolVLMForConditionalGeneration",
    }

    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        norm, bias = self.rms_norm(), self.attention_bias
        attention = self.attention(self.rotary(), qkv_bias=bias, output_bias=bias)
        return LayerSpec(norm, attention, norm, MlpSpec(self.intermediate_size, self.mlp_bias))
