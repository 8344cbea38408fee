"""GLM-4.5 and GLM-4.5-Air."""

from fastdeploy_mtp.config import Count, Positive, Size
from fastdeploy_mtp.models.families.deepseek_v3 import DeepseekExperts
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec


class GlmMoe(DeepseekExperts, kw_only=True):
    MODEL_TYPE = "glm4_moe"
    ARCHITECTURES = ("Glm4MoeForCausalLM",)
    HAS_PARTIAL_ROPE = True

    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: float = 0.5
    n_group: Size = 1
    topk_group: Size = 1
    first_k_dense_replace: Count = 1
    routed_scaling_factor: float = 1.0
    attention_bias: bool = False
    use_qk_norm: bool = False

    def layer(self, index: int) -> LayerSpec:
        norm = self.rms_norm()
        attention = self.attention(
            self.rotary(), qkv_bias=self.attention_bias, qk_norm=norm if self.use_qk_norm else None
        )
        return LayerSpec(norm, attention, norm, self.mlp(index))
