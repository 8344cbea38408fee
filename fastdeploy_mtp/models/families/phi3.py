"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and often `longrope`."""

from typing import Any

from fastdeploy_mtp.config import Positive, Size
from fastdeploy_mtp.formats.tensor_layout import Fusion, TensorLayout
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec


class Phi3(Family, kw_only=True):
    MODEL_TYPE = "phi3"
    ARCHITECTURES = ("Phi3ForCausalLM",)
    HAS_PARTIAL_ROPE = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    rms_norm_eps: Positive = 1e-5

    def layer(self, index: int) -> LayerSpec:
        norm = self.rms_norm()
        attention = self.attention(self.rotary(), window=self.window(index, by_default=True))
        return LayerSpec(norm, attention, norm, MlpSpec(self.intermediate_size))

    def tensor_layout(self) -> TensorLayout:
        spec = self.attention(self.rotary())
        qkv = Fusion({"q_proj": spec.query_size, "k_proj": spec.kv_size, "v_proj": spec.kv_size})
        return TensorLayout(fused={"qkv_proj": qkv, **self.gate_up(self.intermediate_size)})

    def rope_settings(self) -> dict[str, Any]:
        given = super().rope_settings()
        if "long_factor" not in given:
            return given
        # Early releases call it "su" or "yarn". The original length beside it wins, if it is there.
        original = self.original_max_position_embeddings or self.max_position_embeddings
        fixed = {"type": "longrope", "original_max_position_embeddings": original}
        return {"factor": self.max_position_embeddings / original} | given | fixed
