"""MiMo-7B: Qwen2 with an MTP layer."""

from fastdeploy_mtp.models.config import MtpSpec
from fastdeploy_mtp.models.families.qwen import Qwen2


class Mimo(Qwen2, kw_only=True):
    MODEL_TYPE = "mimo"
    ARCHITECTURES = ("MiMoForCausalLM",)

    def mtp(self) -> MtpSpec:
        layer = "model.mtp_layers.0"
        return MtpSpec(
            self.layer_with(window=None),
            layer,
            embedding_norm=f"{layer}.token_layernorm",
            hidden_norm=f"{layer}.hidden_layernorm",
            projection=f"{layer}.input_proj",
            norm=f"{layer}.final_layernorm",
            prefixes=("model.mtp_layers.",),
            hidden_first=True,
            precedes_final_norm=True,
        )
