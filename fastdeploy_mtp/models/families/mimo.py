"""MiMo-7B: Qwen2 with an MTP layer."""

from fastdeploy_mtp.models.config import HeadLayout
from fastdeploy_mtp.models.families.qwen import Qwen2


class Mimo(Qwen2, kw_only=True):
    ARCHITECTURES = ("MiMoForCausalLM",)

    def native_head(self) -> HeadLayout:
        layer = "model.mtp_layers.0"
        return HeadLayout(
            layer,
            embedding_norm=f"{layer}.token_layernorm",
            hidden_norm=f"{layer}.hidden_layernorm",
            projection=f"{layer}.input_proj",
            norm=f"{layer}.final_layernorm",
            all_layers=("model.mtp_layers.",),
            hidden_first=True,
            precedes_final_norm=True,
        )
