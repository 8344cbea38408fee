"""Qwen3-VL, and Qwen3.5 and later. An image keeps its size, within bounds, and is one tile."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from fastdeploy_mtp.config import Count, Positive, Size, refuse_unknown
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.image_tokens import ImageTokens, MRope
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.vision.encoder import Encoder
from fastdeploy_mtp.models.vision.layers import Attention, EncoderLayer, Heads, Linear, layer_norm
from fastdeploy_mtp.models.vision.spec import GeluTanh, PreparedImage, Preprocessing, VisionSpec

if TYPE_CHECKING:
    from PIL.Image import Image

_EPSILON, _WIDEST = 1e-6, 200
# The published limit is four times this. Attention's cost grows with the square, so a phone's
# photo would take ten times as long.
_DEFAULT_MAX_TOKENS = 4096


class _Pixels(msgspec.Struct, frozen=True):
    """Despite their names, these are areas."""

    shortest_edge: Size = 56 * 56
    longest_edge: Size = 28 * 28 * 1280


class _Preprocessing(Preprocessing, kw_only=True):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)
    size: _Pixels = _Pixels()
    min_pixels: Size | None = None
    max_pixels: Size | None = None


class _Rope(msgspec.Struct, frozen=True):
    rope_theta: Positive = 10000.0
    mrope_section: tuple[Count, Count, Count] | None = None
    mrope_interleaved: Literal[True] = True


class _Text(msgspec.Struct, frozen=True):
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None


class _Config(msgspec.Struct, kw_only=True):
    depth: Size = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)
    rope_parameters: _Rope | None = None
    in_channels: Literal[3] = 3
    hidden_act: GeluTanh = "gelu_pytorch_tanh"

    @property
    def heads(self) -> Heads:
        theta = (self.rope_parameters or _Rope()).rope_theta
        return Heads.of(self.hidden_size, self.num_heads, theta)


class Qwen3VlVision(VisionSpec, kw_only=True):
    TENSORS = r"visual\."

    image_token_id: Count = 151655
    vision_config: _Config
    text_config: _Text
    processor: _Preprocessing

    def __post_init__(self) -> None:
        if self.vision_config.heads.dim % 4:
            raise ValueError("the size of the encoder's heads must be a multiple of 4")
        if any(index >= self.vision_config.depth for index in self.deepstack):
            raise ValueError("deepstack_visual_indexes names a layer that the encoder lacks")
        if (self.processor.min_pixels or 0) > self._max_pixels:
            raise ValueError(f"min_pixels is above max_pixels, which is {self._max_pixels}")

    @classmethod
    def overridden(cls, processor: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        """A size that the user gives is not held to our own limit."""
        if not isinstance(size := overrides.get("size"), dict):
            return processor | overrides
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        refuse_unknown("mm_processor_kwargs size", size, list(names))
        others = {key: value for key, value in overrides.items() if key != "size"}
        return processor | {names[key]: value for key, value in size.items()} | others

    @property
    def deepstack(self) -> tuple[int, ...]:
        return self.vision_config.deepstack_visual_indexes

    @property
    def default_sections(self) -> tuple[int, int, int]:
        return 24, 20, 20

    @property
    def patch_side(self) -> int:
        return self.vision_config.patch_size

    @property
    def merge_size(self) -> int:
        return self.vision_config.spatial_merge_size

    @property
    def max_tokens(self) -> int:
        return max(1, self._max_pixels // self._token_side**2)

    @property
    def _token_side(self) -> int:
        return self.patch_side * self.merge_size

    @property
    def _max_pixels(self) -> int:
        by_default = _DEFAULT_MAX_TOKENS * self._token_side**2
        return self.processor.max_pixels or min(self.processor.size.longest_edge, by_default)

    def prepare(self, image: "Image") -> PreparedImage:
        if max(image.size) > _WIDEST * min(image.size):
            raise InputError(
                f"the image is {image.width}x{image.height}, but this model takes none with one "
                f"side over {_WIDEST} times the other"
            )
        side, area, most = self._token_side, image.width * image.height, self._max_pixels
        least = min(most, self.processor.min_pixels or self.processor.size.shortest_edge)
        grid = [round(edge / side) for edge in image.size]
        if (rounded := math.prod(grid) * side**2) < least:
            grid = [math.ceil(edge * math.sqrt(least / area) / side) for edge in image.size]
        if rounded > most or math.prod(grid) > self.max_tokens:
            grid = [math.floor(edge / math.sqrt(area / most) / side) for edge in image.size]
        columns, rows = (min(max(1, each), self.max_tokens) for each in grid)
        tile = image.resize((columns * side, rows * side), self.processor.resample)
        return PreparedImage([tile], [self.image_token_id] * (rows * columns))

    def image_tokens(self, model: ModelConfig, context: int) -> ImageTokens:
        rope = self.text_config.rope_scaling or self.text_config.rope_parameters or _Rope()
        sections = rope.mrope_section or self.default_sections
        mrope = MRope(model.kv_caches[0].rotary, sections, self._token_side, context)
        return ImageTokens(self.image_token_id, mrope, len(self.deepstack))

    def build(self, load: WeightLoader, step_tokens: int) -> Encoder:
        return _Encoder(self, load, step_tokens)


class Qwen35Vision(Qwen3VlVision, kw_only=True):
    image_token_id: Count = 248056

    @property
    def deepstack(self) -> tuple[int, ...]:
        return ()

    @property
    def default_sections(self) -> tuple[int, int, int]:
        return 11, 11, 10


class _Encoder(Encoder):
    def __init__(self, spec: Qwen3VlVision, load: WeightLoader, step_tokens: int) -> None:
        self._config = config = spec.vision_config
        width, side, frames = config.hidden_size, config.patch_size, config.temporal_patch_size
        super().__init__(spec, load, step_tokens, width, config.heads)
        weight = load.floats("visual.patch_embed.proj.weight", width, 3, frames, side, side)
        bias = load.floats("visual.patch_embed.proj.bias", width)
        self._embed = self.patch_embedding(weight.transpose(0, 2, 3, 4, 1), bias)
        self._positions = load.floats(
            "visual.pos_embed.weight", config.num_position_embeddings, width
        )
        self.layers = [self._layer(f"visual.blocks.{index}") for index in range(config.depth)]
        self._merge = self._merger("visual.merger", width)
        mergers = {
            index: self._merger(f"visual.deepstack_merger_list.{number}", self.group * width)
            for number, index in enumerate(spec.deepstack)
        }
        self.deepstack = dict(sorted(mergers.items()))

    def embed(self, pixels: np.ndarray, places: np.ndarray, grid: tuple[int, int]) -> None:
        """An image is a video that stands still. The table of positions is stretched over it."""
        side = math.isqrt(len(self._positions))
        exact = (places * (side - 1) / np.maximum(np.array(grid) - 1, 1)).astype(np.float32)
        positions = np.zeros((len(places), self._config.hidden_size), np.float32)
        for corner in np.ndindex(2, 2):
            nearest = np.floor(exact) + np.array(corner, np.float32)
            rows, columns = nearest.astype(int).clip(max=side - 1).T
            weights = (1 - np.abs(exact - nearest)).prod(1, keepdims=True)
            positions += weights * self._positions[rows * side + columns]
        self._embed(np.tile(pixels, self._config.temporal_patch_size), positions)

    def merge(self) -> np.ndarray:
        return self._merge()

    def _layer(self, prefix: str) -> EncoderLayer:
        load, space = self.load, self.space
        width, size = self._config.hidden_size, self._config.intermediate_size

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return Linear.with_bias(load, space, Projection(f"{prefix}.{name}", outputs), inputs)

        def third(number: int, first_column: int = 0) -> Linear:
            kept = slice(number * width, (number + 1) * width)
            part = Projection(f"{prefix}.attn.qkv", 3 * width, None, kept)
            return Linear.with_bias(load, space, part, width, first_column)

        first, second = (
            layer_norm(load, space.count, f"{prefix}.norm{n}", _EPSILON) for n in (1, 2)
        )
        output = linear("attn.proj", width, width)
        attention = Attention(first, third(0), third(1), third(2, width), output)
        up, down = linear("mlp.linear_fc1", size, width), linear("mlp.linear_fc2", width, size)
        return EncoderLayer(space, attention, second, up, down, size)

    def _merger(self, name: str, normed_width: int) -> Callable[[], np.ndarray]:
        """Its norm is over each patch, or over all of a token's together."""
        load, space, backend, count = self.load, self.space, self.backend, self.num_tokens
        width = self.group * self._config.hidden_size
        is_per_patch = normed_width != width
        rows = space.count if is_per_patch else count
        norm = layer_norm(load, rows, f"{name}.norm", _EPSILON, normed_width)
        up, down = (
            load.matrix(
                [Projection(f"{name}.linear_fc{n}", outputs)], width, True, is_sensitive=True
            )
            for n, outputs in ((1, width), (2, self.text_width))
        )
        merged, inner, out = (
            backend.buffer((self.piece_tokens, each), "float32")
            for each in (width, width, self.text_width)
        )

        def merge() -> np.ndarray:
            if is_per_patch:
                norm(space.residual, space.residual)
            merged.write(tokens := self.by_token().reshape(-1, width))
            count.write([len(tokens)])
            if not is_per_patch:
                norm(merged, merged)
            backend.linear(count, merged, up, inner)
            backend.gelu(count, inner, approximate=False)
            backend.linear(count, inner, down, out)
            return out.read(len(tokens)).copy()

        return merge
