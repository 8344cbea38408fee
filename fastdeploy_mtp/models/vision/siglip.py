"""SigLIP, the encoder of SmolVLM and Gemma 3. Its tiles are squares of one size."""

from typing import Literal

import msgspec
import numpy as np

from fastdeploy_mtp.config import Positive, Size
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.vision.encoder import Encoder
from fastdeploy_mtp.models.vision.layers import Attention, EncoderLayer, Heads, Linear, layer_norm
from fastdeploy_mtp.models.vision.spec import GeluTanh, VisionSpec


class SiglipConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    image_size: Size = 224
    patch_size: Size = 16
    layer_norm_eps: Positive = 1e-6
    num_channels: Literal[3] = 3
    hidden_act: GeluTanh = "gelu_pytorch_tanh"

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size


class SiglipVision(VisionSpec, kw_only=True):
    vision_config: SiglipConfig

    def __post_init__(self) -> None:
        Heads.of(self.vision_config.hidden_size, self.vision_config.num_attention_heads)
        if not self.merge_size or self.vision_config.patches_per_side % self.merge_size:
            raise ValueError("the encoder's patches cannot be shared equally among its tokens")

    @property
    def patch_side(self) -> int:
        return self.vision_config.patch_size

    @property
    def max_tokens(self) -> int:
        return (self.vision_config.patches_per_side // self.merge_size) ** 2


class SiglipEncoder(Encoder):
    def __init__(self, spec: SiglipVision, load: WeightLoader, step_tokens: int, root: str) -> None:
        self._config = config = spec.vision_config
        width, side = config.hidden_size, config.patch_size
        heads = Heads.of(width, config.num_attention_heads)
        super().__init__(spec, load, step_tokens, width, heads)
        name, load = f"{root}.embeddings", self.load
        weight = load.floats(f"{name}.patch_embedding.weight", width, 3, side, side)
        bias = load.floats(f"{name}.patch_embedding.bias", width)
        self._embed = self.patch_embedding(weight.transpose(0, 2, 3, 1), bias)
        shape = config.patches_per_side**2, width
        self._positions = load.floats(f"{name}.position_embedding.weight", *shape)
        indices = range(config.num_hidden_layers)
        self.layers = [self._layer(f"{root}.encoder.layers.{index}") for index in indices]
        self._norm = layer_norm(
            load, self.space.count, f"{root}.post_layernorm", config.layer_norm_eps
        )

    def embed(self, pixels: np.ndarray, places: np.ndarray, grid: tuple[int, int]) -> None:
        self._embed(pixels, self._positions[places[:, 0] * grid[1] + places[:, 1]])

    def final_states(self) -> np.ndarray:
        """[tokens, patches, width]"""
        self._norm(self.space.residual, self.space.residual)
        return self.by_token()

    def _layer(self, prefix: str) -> EncoderLayer:
        load, space, config = self.load, self.space, self._config
        width, size = config.hidden_size, config.intermediate_size

        def linear(name: str, outputs: int = width, inputs: int = width, first: int = 0) -> Linear:
            return Linear.with_bias(
                load, space, Projection(f"{prefix}.{name}", outputs), inputs, first
            )

        first, second = (
            layer_norm(load, space.count, f"{prefix}.layer_norm{number}", config.layer_norm_eps)
            for number in (1, 2)
        )
        attention = Attention(
            first,
            linear("self_attn.q_proj"),
            linear("self_attn.k_proj"),
            linear("self_attn.v_proj", first=width),
            linear("self_attn.out_proj"),
        )
        up, down = linear("mlp.fc1", outputs=size), linear("mlp.fc2", inputs=size)
        return EncoderLayer(space, attention, second, up, down, size)
