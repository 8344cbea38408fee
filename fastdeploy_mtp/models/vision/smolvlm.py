"""SmolVLM and Idefics 3. An image becomes a grid of tiles, and then an overview of the whole."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np

from fastdeploy_mtp.config import Count, Size
from fastdeploy_mtp.models.layers.weight_loader import Projection, WeightLoader
from fastdeploy_mtp.models.vision.encoder import Encoder
from fastdeploy_mtp.models.vision.siglip import SiglipConfig, SiglipEncoder, SiglipVision
from fastdeploy_mtp.models.vision.spec import LANCZOS, PreparedImage, Preprocessing, Resampling

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND, _OVERVIEW = "<fake_token_around_image>", "<global-img>"


class _Edge(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Annotated[int, msgspec.Meta(gt=0, le=4096)]


class _Preprocessing(Preprocessing, kw_only=True):
    resample: Resampling = LANCZOS
    do_image_splitting: bool = True
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)


class _Config(SiglipConfig, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class SmolVlmVision(SiglipVision, kw_only=True):
    TENSORS = r"(vision_model|connector)\."

    image_token_id: Count = 128257
    scale_factor: Size = 2
    vision_config: _Config
    processor: _Preprocessing

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.processor.max_image_size.longest_edge != self.vision_config.image_size:
            raise ValueError("max_image_size must be the encoder's image_size")

    @property
    def merge_size(self) -> int:
        return self.scale_factor

    def prepare(self, image: "Image") -> PreparedImage:
        """It is resized up to three times, as in transformers, so that the pixels are the same."""
        settings, side = self.processor, self.vision_config.image_size
        short, long = _with_longest_edge(image, settings.size.longest_edge)
        image = _resized(image, max(1, short + short % 2) if short < long else long, long, settings)
        if settings.do_image_splitting:
            short, long = _with_longest_edge(image, long + -long % side)
            image = _resized(image, max(side, short + -short % side), long, settings)
        tiles, tokens = [], [self.image_token_id] * self.max_tokens
        text: list[str | int] = []
        if settings.do_image_splitting and long > side:
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    text += [_AROUND, f"<row_{row}_col_{column}>", *tokens]
                text.append("\n")
            text.append("\n")
        tiles.append(image.resize((side, side), settings.resample))
        return PreparedImage(tiles, [*text, _AROUND, _OVERVIEW, *tokens, _AROUND])

    def build(self, load: WeightLoader, step_tokens: int) -> Encoder:
        return _Encoder(self, load, step_tokens)


def _with_longest_edge(image: "Image", long: int) -> tuple[int, int]:
    """The short and the long edge, rounded as transformers does."""
    aspect = image.width / image.height
    return int(long / aspect if aspect >= 1 else long * aspect), long


def _resized(image: "Image", short: int, long: int, settings: Preprocessing) -> "Image":
    size = (long, short) if image.width >= image.height else (short, long)
    return image.resize(size, settings.resample)


class _Encoder(SiglipEncoder):
    def __init__(self, spec: SmolVlmVision, load: WeightLoader, step_tokens: int) -> None:
        super().__init__(spec, load, step_tokens, "vision_model")
        inputs = self.group * spec.vision_config.hidden_size
        part = Projection("connector.modality_projection.proj", self.text_width)
        self._project = self.projection(load.matrix([part], inputs, is_sensitive=True), inputs)

    def merge(self) -> np.ndarray:
        states = self.final_states()
        return self._project(states.reshape(len(states), -1))
