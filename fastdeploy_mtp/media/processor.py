"""Turns a decoded image into the pixels that the encoder reads and the tokens that stand for it."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import ImageInput
from fastdeploy_mtp.models.vision.spec import VisionSpec
from fastdeploy_mtp.text.tokenizer import Tokenizer


class ProcessedImage(NamedTuple):
    tiles: list[Image]
    text: str  # replaces the processor's `placeholder` before the prompt is tokenized


class ImageProcessor:
    def __init__(self, spec: VisionSpec, tokenizer: Tokenizer) -> None:
        self._spec, self._tokenizer = spec, tokenizer
        self.placeholder = self._name_of(spec.template_token_id)
        """What the chat template writes for an image."""

    def process(self, image: Image) -> ProcessedImage:
        """The image must be RGB."""
        tiles, parts = self._spec.prepare(image)
        names = (each if isinstance(each, str) else self._name_of(each) for each in parts)
        return ProcessedImage(tiles, "".join(names))

    def locate(
        self, token_ids: Sequence[int], images: Sequence[ProcessedImage], cache_salt: str
    ) -> list[ImageInput]:
        """Finds each tile's tokens in the prompt."""
        places = np.flatnonzero(np.array(token_ids) == self._spec.image_token_id).tolist()
        found, taken = [], 0
        for tile in (tile for image in images for tile in image.tiles):
            length = self._spec.num_tokens(tile.height, tile.width)
            own, taken = places[taken : taken + length], taken + length
            if len(own) < length or own[-1] - own[0] >= length:
                raise InputError("the prompt lacks some of its images' placeholder tokens")
            pixels = tile.tobytes()
            key = hashlib.sha256(struct.pack("<II", *tile.size) + pixels + cache_salt.encode())
            found.append(ImageInput(key.digest(), own[0], length, tile.height, tile.width, pixels))
        if taken < len(places):
            raise InputError("the prompt has more placeholder tokens than its images fill")
        return found

    def attention_mask_offset(self, images: Sequence[ImageInput], length: int) -> list[int] | None:
        """For a model whose image tokens see each other."""
        if not (images and self._spec.is_bidirectional):
            return None
        offsets = list(range(length))
        for image in images:
            offsets[image.offset : image.end] = [image.end - 1] * image.length
        return offsets

    def _name_of(self, token_id: int) -> str:
        if not (name := self._tokenizer.token_name(token_id)):
            raise InputError(
                f"the tokenizer lacks token {token_id}, which marks this model's images"
            )
        return name
