"""gpt-oss: every other layer has a short window, each head a sink, and all MLPs are experts."""

import dataclasses
from typing import Any

from fastdeploy_mtp.backend import Activation, Routing
from fastdeploy_mtp.config import Count, Positive, Size
from fastdeploy_mtp.formats.tensor_layout import TensorLayout
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec

_SWIGLU = 1.702, 7.0  # as in Activation.SWIGLU_OAI
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Family, kw_only=True):
    MODEL_TYPE = "gpt_oss"
    ARCHITECTURES = ("GptOssForCausalLM",)

    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: float = 150_000.0
    sliding_window: Count | None = 128
    attention_bias: bool = True
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = _SWIGLU[0]
    swiglu_limit: float = _SWIGLU[1]

    def layer(self, index: int) -> LayerSpec:
        if (self.swiglu_alpha, self.swiglu_limit) != _SWIGLU:
            raise ValueError(f"swiglu_alpha and swiglu_limit must be {_SWIGLU}")
        norm, bias, window = (
            self.rms_norm(),
            self.attention_bias,
            self.window(index, index % 2 == 0),
        )
        attention = self.attention(self.rotary(), qkv_bias=bias, output_bias=bias, window=window)
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        experts = MoeSpec(*sizes, Routing(), activation=Activation.SWIGLU_OAI, has_biases=True)
        return LayerSpec(norm, dataclasses.replace(attention, has_sinks=True), norm, experts)

    def tensor_layout(self) -> TensorLayout:
        interleaved = self.gate_up(self.intermediate_size, groups=self.intermediate_size)
        renamed = {r"\.mlp\.router\.": ".mlp.gate."}
        return TensorLayout(renamed, interleaved, experts_are_transposed=True)

    def rope_settings(self) -> dict[str, Any]:
        return super().rope_settings() or _YARN
