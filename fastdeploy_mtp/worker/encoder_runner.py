"""Encodes images between the steps' passes, and keeps their embeddings until told to drop them."""

import time
from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.ipc.messages import ImageInput, StepPlan
from fastdeploy_mtp.models.vision.encoder import Encoder, Encoding

# A step gives the encoder this long, or as long as the rest of the last step took, up to a limit.
# Open streams wait for that, and for the piece that is under way.
_SECONDS_A_STEP, _MOST_STRETCH = 0.05, 40


class EncoderRunner:
    def __init__(self, encoder: Encoder) -> None:
        self.num_ended = 0
        """The images that it has finished, or been told to drop half-way."""
        self._encoder = encoder
        self._embeddings: dict[bytes, np.ndarray] = {}
        self._under_way: tuple[bytes, Encoding] | None = None
        self._paused_at = 0.0

    def execute(self, plan: StepPlan) -> None:
        paused = time.perf_counter() - self._paused_at if self._under_way else 0.0
        for key in plan.freed_images:
            self._embeddings.pop(key, None)
            if self._under_way and self._under_way[0] == key:
                self._end()
        if image := plan.image_to_encode:
            self._under_way = image.key, self._encoder.encode(image)
        seconds = min(max(paused, _SECONDS_A_STEP), _MOST_STRETCH * _SECONDS_A_STEP)
        deadline = time.perf_counter() + seconds
        while self._under_way:
            if self._advance(*self._under_way):
                self._end()
            if time.perf_counter() > deadline:
                break
        self._paused_at = time.perf_counter()

    def encode_now(self, image: ImageInput) -> None:
        """For a request that no scheduler knows of. No other image may be under way."""
        encoding = self._encoder.encode(image)
        while not self._advance(image.key, encoding):
            pass

    def embeddings(
        self, images: Sequence[ImageInput], start: int, end: int
    ) -> dict[int, np.ndarray]:
        """By position, for the image tokens from `start` to `end`."""
        return {
            position: self._embeddings[image.key][position - image.offset]
            for image in images
            for position in range(max(start, image.offset), min(end, image.end))
        }

    def _advance(self, key: bytes, encoding: Encoding) -> bool:
        """By one piece. Says whether the image is done."""
        try:
            next(encoding)
        except StopIteration as end:
            self._embeddings[key] = end.value
            return True
        return False

    def _end(self) -> None:
        self._under_way = None
        self.num_ended += 1
