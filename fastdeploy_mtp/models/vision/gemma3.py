"""Gemma 3. An image is stretched to one square, whose patches are averaged into tokens."""

import math
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np

from fastdeploy_mtp.backend import Norm, filled_buffer
from fastdeploy_mtp.config import Count, Size
from fastdeploy_mtp.models.layers.weight_loader import WeightLoader
from fastdeploy_mtp.models.vision.encoder import Encoder
from fastdeploy_mtp.models.vision.siglip import SiglipEncoder, SiglipVision
from fastdeploy_mtp.models.vision.spec import BILINEAR, PreparedImage, Preprocessing, Resampling

if TYPE_CHECKING:
    from PIL.Image import Image


class _Preprocessing(Preprocessing, kw_only=True):
    resample: Resampling = BILINEAR
    do_pan_and_scan: Literal[False] = False


class Gemma3Vision(SiglipVision, kw_only=True):
    TENSORS = r"vision_tower\.(?!head\.)|multi_modal_projector\."

    image_token_id: Count = msgspec.field(default=262144, name="image_token_index")
    boi_token_index: Count = 255999
    eoi_token_index: Count = 256000
    mm_tokens_per_image: Size = 256
    processor: _Preprocessing

    @property
    def template_token_id(self) -> int:
        return self.boi_token_index

    @property
    def is_bidirectional(self) -> bool:
        return True

    @property
    def merge_size(self) -> int:
        return self.vision_config.patches_per_side // math.isqrt(self.mm_tokens_per_image)

    def prepare(self, image: "Image") -> PreparedImage:
        side, tokens = self.vision_config.image_size, [self.image_token_id] * self.max_tokens
        tile = image.resize((side, side), self.processor.resample)
        return PreparedImage(
            [tile], ["\n\n", self.boi_token_index, *tokens, self.eoi_token_index, "\n\n"]
        )

    def build(self, load: WeightLoader, step_tokens: int) -> Encoder:
        return _Encoder(self, load, step_tokens)


class _Encoder(SiglipEncoder):
    def __init__(self, spec: Gemma3Vision, load: WeightLoader, step_tokens: int) -> None:
        super().__init__(spec, load, step_tokens, "vision_tower")
        name, width = "multi_modal_projector", spec.vision_config.hidden_size
        gain = filled_buffer(self.backend, load.gain(f"{name}.mm_soft_emb_norm", width) + 1)
        weight = load.floats(f"{name}.mm_input_projection_weight", width, self.text_width)
        matrix = self.backend.matrix(weight.T, bits=load.precision.fine)
        self._project = self.projection(
            matrix, width, Norm(gain, spec.vision_config.layer_norm_eps)
        )

    def merge(self) -> np.ndarray:
        return self._project(self.final_states().mean(1))
