"""Reads a conversation's images, one at a time, into what the model sees of them."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import PIL.Image

from fastdeploy_mtp.chat.conversation import Attachment, Block, Image, SeenImage, Turn, question_of
from fastdeploy_mtp.config import EngineConfig, refuse_unknown
from fastdeploy_mtp.errors import InputError, PromptTooLongError
from fastdeploy_mtp.media.decoding import decode, upright_rgb
from fastdeploy_mtp.media.processor import ImageProcessor
from fastdeploy_mtp.media.sources import ImageSources
from fastdeploy_mtp.models.vision.spec import VisionSpec
from fastdeploy_mtp.text.tokenizer import Tokenizer

_DETAILS = ["auto", "low", "high", "original"]
_LOW_DETAIL_SIDE = 512  # as at OpenAI
# An image at its full size can take hundreds of megabytes.
_decoders = threading.BoundedSemaphore(2)

# What came of each image so far, or why nothing did. A chat may be tried at several lengths.
ReadImages = dict[Image, SeenImage | str]


class TooManyImagesError(InputError):
    pass


class Room(NamedTuple):
    tokens: int
    cut_side: Literal["left", "right"] | None = None  # if the prompt will be cut to that length


class ImageReader:
    def __init__(self, vision: VisionSpec, tokenizer: Tokenizer, config: EngineConfig) -> None:
        self.processor = ImageProcessor(vision, tokenizer)
        self._max_images = config.max_images
        self._vision, self._sources = vision, ImageSources(config)

    def read(
        self, turns: Sequence[Turn], room: Room, known: ReadImages | None = None
    ) -> list[Turn]:
        """An image that cannot be used is refused in the question, and leaves a note elsewhere."""
        known = {} if known is None else known
        question = question_of(turns)
        images = [
            (image, turn is question)
            for turn in turns
            if turn.role != "assistant"
            for image in turn.images
        ]
        if len(images) > self._max_images:
            raise TooManyImagesError(
                f"the conversation has {len(images)} images, and --limit-mm-per-prompt allows "
                f"{self._max_images}"
            )
        numbered, tokens = list(enumerate(images, 1)), 0
        # From the end that is kept, so that no more are held than fit.
        for number, (image, is_asked) in numbered if room.cut_side == "right" else numbered[::-1]:
            if image not in known:
                known[image] = self._try(image)
            if isinstance(seen := known[image], SeenImage):
                tokens += seen.num_tokens
            elif is_asked:
                raise InputError(f"image {number} cannot be used: {seen}")
            if tokens > room.tokens:
                if room.cut_side:
                    break
                detail = f"the prompt's images alone take at least {tokens} tokens"
                raise PromptTooLongError(tokens, room.tokens, detail)
        return [_with_images(turn, known) for turn in turns]

    def _try(self, image: Image) -> SeenImage | str:
        try:
            return self._see(image)
        except InputError as error:
            return str(error)

    def _see(self, image: Image) -> SeenImage:
        refuse_unknown("detail", [image.detail], _DETAILS)
        if (source := image.source) is None:
            raise InputError("it has neither a URL nor data, and no files are stored here by id")
        given = source if isinstance(source, PIL.Image.Image) else self._sources.read(source)
        with _decoders:
            pixels = decode(given) if isinstance(given, bytes) else upright_rgb(given)
            if image.detail == "low":
                pixels = _shrunk(pixels)
            processed = self.processor.process(pixels)
        counts = (self._vision.num_tokens(tile.height, tile.width) for tile in processed.tiles)
        return SeenImage(processed, sum(counts))


def _shrunk(image: PIL.Image.Image) -> PIL.Image.Image:
    if (scale := _LOW_DETAIL_SIDE / max(image.size)) >= 1:
        return image
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height))


def _with_images(turn: Turn, known: ReadImages) -> Turn:
    """An image that was not reached lies in the part of the prompt that is cut off."""
    if turn.role == "assistant" or not turn.images:
        return turn
    blocks: list[Block] = []
    for block in turn.blocks:
        if not isinstance(block, Image):
            blocks.append(block)
        elif found := known.get(block):
            blocks.append(Attachment(block.kind, found) if isinstance(found, str) else found)
    return replace(turn, blocks=blocks)
