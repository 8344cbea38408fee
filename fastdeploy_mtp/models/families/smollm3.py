"""SmolLM3: Llama, but every fourth layer has no RoPE."""

from typing import Literal

from fastdeploy_mtp.config import Size
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.mlp import MlpSpec
from fastdeploy_mtp.models.rope import NO_ROPE


class SmolLM3(Family, kw_only=True):
    MODEL_TYPE = "smollm3"
    ARCHITECTURES = ("SmolLM3ForCausalLM",)

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    rope_theta: float = 2_000_000.0
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    no_rope_layers: list[Literal[0, 1]] | None = None  # Despite the name, 1 means RoPE.
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False

    def layer(self, index: int) -> LayerSpec:
        norm, bias = self.rms_norm(), self.attention_bias
        rotary = self.rotary() if self._has_rope(index) else NO_ROPE
        window = self.window(index, self.use_sliding_window and not self._has_rope(index))
        attention = self.attention(rotary, qkv_bias=bias, output_bias=bias, window=window)
        return LayerSpec(norm, attention, norm, MlpSpec(self.intermediate_size, self.mlp_bias))

    def _has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers needs an entry for each layer")
        return bool(self.no_rope_layers[index])
