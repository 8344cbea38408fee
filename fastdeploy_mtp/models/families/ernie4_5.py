"""ERNIE-4.5, dense and MoE."""

from typing import ClassVar

from fastdeploy_mtp.backend import Routing
from fastdeploy_mtp.config import Count, Positive, Size
from fastdeploy_mtp.models.config import MtpSpec
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.decoder_layer import FeedForwardSpec, LayerSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec
from fastdeploy_mtp.models.layers.moe import MoeSpec


class Ernie(Family, kw_only=True):
    MODEL_TYPE = "ernie4_5"
    ARCHITECTURES: ClassVar[tuple[str, ...]] = ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM")

    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    rope_theta: float = 500_000.0
    tie_word_embeddings: bool = True
    use_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        return self._layer_with(self.mlp(index))

    def mlp(self, index: int) -> FeedForwardSpec:
        return MlpSpec(self.intermediate_size, self.use_bias)

    def _layer_with(self, mlp: FeedForwardSpec) -> LayerSpec:
        norm, bias = self.rms_norm(), self.use_bias
        attention = self.attention(self.rotary(interleaved=True), qkv_bias=bias, output_bias=bias)
        return LayerSpec(norm, attention, norm, mlp)

    def mtp(self) -> MtpSpec:
        return MtpSpec(
            self._layer_with(MlpSpec(self.intermediate_size, self.use_bias)),  # never experts
            "model.mtp_block.0",
            embedding_norm="model.mtp_emb_norm.0",
            hidden_norm="model.mtp_hidden_norm.0",
            projection="model.mtp_linear_proj.0",
            norm="model.norm",
            prefixes=("model.mtp_",),
        )


class ErnieMoe(Ernie, kw_only=True):
    MODEL_TYPE = "ernie4_5_moe"
    ARCHITECTURES = ("Ernie4_5_MoeForCausalLM",)

    head_dim: Size | None = None
    moe_intermediate_size: Size
    moe_k: Size
    moe_num_experts: Size
    moe_num_shared_experts: Count = 0  # as in FastDeploy; transformers always writes it
    moe_layer_start_index: Count = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: Size = 1

    def mlp(self, index: int) -> FeedForwardSpec:
        if self.use_bias:
            raise ValueError("use_bias is not supported with experts")
        end = self.moe_layer_end_index
        span = range(self.moe_layer_start_index, end + 1 if end >= 0 else self.num_hidden_layers)
        if index not in span or (index + 1) % self.moe_layer_interval:
            return MlpSpec(self.intermediate_size)
        return MoeSpec(
            self.moe_num_experts,
            self.moe_k,
            self.moe_intermediate_size,
            Routing(),
            self.moe_num_shared_experts * self.moe_intermediate_size,
            bias_name="moe_statics.e_score_correction_bias",
            bias_is_row=True,
        )
