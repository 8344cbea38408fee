"""What all image encoders' settings share. msgspec fills a spec's fields from config.json."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from fastdeploy_mtp.config import Count, Positive
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.image_tokens import ImageTokens
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader

if TYPE_CHECKING:
    from PIL.Image import Image

    from fastdeploy_mtp.models.vision.encoder import Encoder

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers
Resampling = Annotated[int, msgspec.Meta(ge=0, le=5)]
GeluTanh = Literal["gelu_pytorch_tanh"]


class Preprocessing(msgspec.Struct, kw_only=True):
    """The keys of the image processor's settings, with transformers' defaults."""

    resample: Resampling = BICUBIC
    do_resize: Literal[True] = True
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)


class PreparedImage(NamedTuple):
    tiles: list["Image"]  # Each is encoded alone.
    text: list[str | int]  # what stands for them in the prompt: text and token ids


class VisionSpec(msgspec.Struct, kw_only=True):
    TENSORS: ClassVar[str]  # a pattern for the start of the encoder's names

    image_token_id: Count  # the placeholder, which each embedding replaces
    processor: Preprocessing

    @classmethod
    def overridden(cls, processor: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        """The image processor's settings, with the user's in place."""
        return processor | overrides

    @property
    def template_token_id(self) -> int:
        """What the chat template writes for a whole image."""
        return self.image_token_id

    @property
    def is_bidirectional(self) -> bool:
        """Whether an image's tokens see each other in the language model."""
        return False

    @property
    def patch_side(self) -> int:
        """In pixels."""
        raise NotImplementedError

    @property
    def merge_size(self) -> int:
        """A token is made of a square of patches, with this many on a side."""
        raise NotImplementedError

    @property
    def max_tokens(self) -> int:
        """Of one tile."""
        raise NotImplementedError

    def prepare(self, image: "Image") -> PreparedImage:
        raise NotImplementedError

    def build(self, load: WeightLoader, step_tokens: int) -> "Encoder":
        """The loader's hidden size is the language model's."""
        raise NotImplementedError

    def image_tokens(self, model: ModelConfig, context: int) -> ImageTokens:
        return ImageTokens(self.image_token_id)

    def num_tokens(self, height: int, width: int) -> int:
        side = self.patch_side * self.merge_size
        return (height // side) * (width // side)
