"""Gemma 4. An image keeps its shape, and is resized to fill a budget of tokens."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np

from fastdeploy_mtp.backend import Activation, Buffer, Norm, filled_buffer
from fastdeploy_mtp.config import Count, Positive, Size
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.image_tokens import ImageTokens
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.vision.encoder import Encoder
from fastdeploy_mtp.models.vision.layers import (
    Attention,
    Clipping,
    EncoderLayer,
    Heads,
    Linear,
    Patches,
    layer_norm,
    rms_norm,
)
from fastdeploy_mtp.models.vision.spec import GeluTanh, PreparedImage, Preprocessing, VisionSpec

if TYPE_CHECKING:
    from PIL.Image import Image


class _Preprocessing(Preprocessing, kw_only=True):
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0, 0, 0)
    image_std: tuple[Positive, Positive, Positive] = (1, 1, 1)
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class _Text(msgspec.Struct, kw_only=True):
    pad_token_id: Count = 0
    use_bidirectional_attention: Literal["vision"] | None = None


class _Patching(msgspec.Struct, kw_only=True):
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    rms_norm_eps: Positive = 1e-6


class _Gemma4(VisionSpec, kw_only=True):
    image_token_id: Count = 258880
    boi_token_id: Count = 255999
    eoi_token_id: Count = 258882
    text_config: _Text
    vision_config: _Patching
    processor: _Preprocessing

    @property
    def is_bidirectional(self) -> bool:
        return bool(self.text_config.use_bidirectional_attention)

    @property
    def max_tokens(self) -> int:
        return self.processor.max_soft_tokens

    def prepare(self, image: "Image") -> PreparedImage:
        side, most = self.patch_side * self.merge_size, self.max_tokens
        factor = math.sqrt(most * side**2 / (image.width * image.height))
        columns, rows = (min(max(1, math.floor(factor * edge / side)), most) for edge in image.size)
        tile = image.resize((columns * side, rows * side), self.processor.resample)
        tokens = [self.image_token_id] * (rows * columns)
        return PreparedImage([tile], [self.boi_token_id, *tokens, self.eoi_token_id])

    def image_tokens(self, model: ModelConfig, context: int) -> ImageTokens:
        token_id = self.text_config.pad_token_id
        return ImageTokens(token_id, full_attention_is_causal=self.is_bidirectional)


def _to_text(encoder: Encoder, name: str, epsilon: float) -> Callable[[np.ndarray], np.ndarray]:
    width = encoder.load.hidden_size
    part = Projection(f"{name}.embedding_projection", encoder.text_width)
    norm = Norm(filled_buffer(encoder.backend, np.ones(width, np.float32)), epsilon)
    return encoder.projection(encoder.load.matrix([part], width, is_sensitive=True), width, norm)


class _Rope(msgspec.Struct, frozen=True):
    rope_theta: Positive = 100.0


class _Tower(_Patching, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    position_embedding_size: Size = 10240
    rope_parameters: _Rope | None = None
    use_clipped_linears: bool = False
    standardize: bool = False
    hidden_activation: GeluTanh = "gelu_pytorch_tanh"


class Gemma4Vision(_Gemma4, kw_only=True):
    TENSORS = r"(vision_tower|embed_vision)\."

    vision_config: _Tower

    def __post_init__(self) -> None:
        config = self.vision_config
        if config.head_dim % 4 or config.num_attention_heads % config.num_key_value_heads:
            raise ValueError("the encoder's heads have a size or a number that cannot be")
        if config.position_embedding_size < self.max_tokens * self.merge_size:
            raise ValueError("position_embedding_size is too small for max_soft_tokens")

    @property
    def patch_side(self) -> int:
        return self.vision_config.patch_size

    @property
    def merge_size(self) -> int:
        return self.vision_config.pooling_kernel_size

    def build(self, load: WeightLoader, step_tokens: int) -> Encoder:
        return _Encoder(self, load, step_tokens)


class _Encoder(Encoder):
    def __init__(self, spec: Gemma4Vision, load: WeightLoader, step_tokens: int) -> None:
        config = spec.vision_config
        width, theta = config.hidden_size, (config.rope_parameters or _Rope()).rope_theta
        heads = Heads(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim, theta, 1
        )
        super().__init__(spec, load, step_tokens, width, heads)
        name, load = "vision_tower.patch_embedder", self.load
        weight = load.checkpoint.weight(
            f"{name}.input_proj.weight", width, 3 * config.patch_size**2
        )
        self._embed = self.patch_embedding(weight)
        shape = 2, config.position_embedding_size, width
        table = load.checkpoint.tensor(f"{name}.position_embedding_table", *shape)
        self._positions = table[:, : spec.max_tokens * spec.merge_size].astype(np.float32)
        self.layers = [
            _Layer(load, self.space, config, f"vision_tower.encoder.layers.{index}")
            for index in range(config.num_hidden_layers)
        ]
        self._bias, self._scale = np.zeros(width, np.float32), np.ones(width, np.float32)
        if config.standardize:
            self._bias = load.floats("vision_tower.std_bias", width)
            self._scale = load.floats("vision_tower.std_scale", width)
        self._project = _to_text(self, "embed_vision", config.rms_norm_eps)

    def rope_coordinates(self, places: np.ndarray) -> np.ndarray:
        return places[:, ::-1]

    def embed(self, pixels: np.ndarray, places: np.ndarray, grid: tuple[int, int]) -> None:
        of_columns, of_rows = self._positions
        self._embed(2 * pixels - 1, of_columns[places[:, 1]] + of_rows[places[:, 0]])

    def merge(self) -> np.ndarray:
        pooled = self.by_token().mean(1) * math.sqrt(self.load.hidden_size)
        return self._project((pooled - self._bias) * self._scale)


class _Layer(EncoderLayer):
    """Its MLP is gated, and each block's result has a norm too."""

    def __init__(self, load: WeightLoader, space: Patches, config: _Tower, prefix: str) -> None:
        self._load, self._prefix, self._is_clipped = load, prefix, config.use_clipped_linears
        self.space, epsilon, dim = space, config.rms_norm_eps, config.head_dim
        width, size = config.hidden_size, config.intermediate_size
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        # It pairs channels within each half of a head, and the kernels pair the halves.
        order = np.arange(dim).reshape(2, 2, -1).transpose(1, 0, 2).ravel()
        of_query, of_key = (load.gain(f"{prefix}.self_attn.{x}_norm", dim)[order] for x in "qk")
        gains = [of_query] * heads, [of_key] * kv_heads + [np.ones_like(of_key)] * kv_heads
        first, self._after_attention, second, self._after_mlp = (
            rms_norm(load, space.count, f"{prefix}.{name}_layernorm", epsilon)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        keys = kv_heads * dim
        attention = Attention(
            first,
            self._linear("self_attn.q_proj", heads * dim, width, order),
            self._linear("self_attn.k_proj", keys, width, order, after=keys),
            self._linear("self_attn.v_proj", keys, width, before=keys),
            self._linear("self_attn.o_proj", width, heads * dim),
            *(Norm(filled_buffer(load.backend, np.array(each)), epsilon) for each in gains),
        )
        up, self._gate = (self._linear(f"mlp.{name}_proj", size, width) for name in ("up", "gate"))
        super().__init__(
            space, attention, second, up, self._linear("mlp.down_proj", width, size), size
        )
        self._gates, self._ones = space.shared("gates", size), space.column(1)
        self._result = space.shared("block result", width)

    def add_attention(self, output: Linear, attended: Buffer) -> None:
        output(attended, self._result)
        self._after_attention(self._result, self.normed)
        self._add_normed()

    def feed_forward(self) -> None:
        space = self.space
        self.norm(space.residual, self.normed)
        self._gate(self.normed, self._gates)
        self.up(self.normed, self.inner)
        space.backend.gate(space.count, self._gates, Activation.GELU_TANH, self.inner, self.inner)
        self.down(self.inner, self._result)
        self._after_mlp(self._result, self.normed)
        self._add_normed()

    def _add_normed(self) -> None:
        space = self.space
        space.backend.add_weighted(space.count, self.normed, self._ones, space.residual)

    def _linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        order: np.ndarray | None = None,
        before: int = 0,
        after: int = 0,
    ) -> Linear:
        """Its result has other columns `before` and `after` its own."""
        load, name = self._load, f"{self._prefix}.{name}"
        matrix = load.matrix(
            [Projection(f"{name}.linear", outputs, order)], inputs, is_sensitive=True
        )
        if not self._is_clipped:
            return Linear(self.space, matrix, before)

        def bounds(side: str, width: int, own: slice) -> Buffer:
            values = np.array([[-np.inf], [np.inf]], np.float32).repeat(width, 1)
            values[:, own] = [
                [load.checkpoint.scalar(f"{name}.{side}_{end}")] for end in ("min", "max")
            ]
            return filled_buffer(load.backend, values)

        clipping = Clipping(
            bounds("input", inputs, slice(None)),
            bounds("output", before + outputs + after, slice(before, before + outputs)),
            self.space.shared("clipped inputs", inputs),
        )
        return Linear(self.space, matrix, before, clipping)


class _Embedder(_Patching, kw_only=True):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120


class _UnifiedText(_Text, kw_only=True):
    use_bidirectional_attention: Literal["vision"] | None = "vision"


class Gemma4UnifiedVision(_Gemma4, kw_only=True):
    """It has no layers of its own: a token's pixels are only projected."""

    TENSORS = r"embed_vision\."

    text_config: _UnifiedText
    vision_config: _Embedder

    def __post_init__(self) -> None:
        if self.vision_config.mm_posemb_size < self.max_tokens:
            raise ValueError("mm_posemb_size is too small for max_soft_tokens")

    @property
    def patch_side(self) -> int:
        return self.vision_config.patch_size * self.vision_config.pooling_kernel_size

    @property
    def merge_size(self) -> int:
        return 1

    def build(self, load: WeightLoader, step_tokens: int) -> Encoder:
        return _UnifiedEncoder(self, load, step_tokens)


class _UnifiedEncoder(Encoder):
    def __init__(self, spec: Gemma4UnifiedVision, load: WeightLoader, step_tokens: int) -> None:
        config, inputs, name = spec.vision_config, 3 * spec.patch_side**2, "embed_vision"
        super().__init__(spec, load, step_tokens, width := config.mm_embed_dim, None)
        load, space = self.load, self.space
        self._before, self._after, self._last = (
            layer_norm(load, space.count, f"{name}.{norm}", 1e-5, size)
            for norm, size in (("patch_ln1", inputs), ("patch_ln2", width), ("pos_norm", width))
        )
        self._dense = Linear.with_bias(
            load, space, Projection(f"{name}.patch_dense", width), inputs
        )
        table = load.checkpoint.tensor(f"{name}.pos_embedding", config.mm_posemb_size, 2, width)
        self._positions = table[: spec.max_tokens].astype(np.float32)
        self._pixels, self._added = space.borrow(inputs, width)
        self._project = _to_text(self, name, config.rms_norm_eps)

    def embed(self, pixels: np.ndarray, places: np.ndarray, grid: tuple[int, int]) -> None:
        space, residual = self.space, self.space.residual
        self._pixels.write(pixels)
        self._before(self._pixels, self._pixels)
        self._dense(self._pixels, residual)
        self._after(residual, residual)
        self._added.write(self._positions[places[:, 1], 0] + self._positions[places[:, 0], 1])
        self.backend.add_weighted(space.count, self._added, space.column(1), residual)
        self._last(residual, residual)

    def merge(self) -> np.ndarray:
        return self._project(self.by_token()[:, 0])
