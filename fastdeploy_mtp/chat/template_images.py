"""Carries images through a chat template.

While a chat is rearranged, each image is a mark in its turn's text, and so goes where that goes.
"""

import itertools
import re
import secrets
from dataclasses import replace

from fastdeploy_mtp.chat.conversation import SeenImage, Text, Thought, ToolCall, Turn
from fastdeploy_mtp.chat.template_traits import IMAGE_PART, Json, Traits, text_part
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.media.processor import ProcessedImage


class ImageMarks:
    """For one rendering of one chat."""

    def __init__(self, traits: Traits, placeholder: str) -> None:
        self._traits, self._placeholder = traits, placeholder
        self._mark = secrets.token_hex(16)
        self._pattern = re.compile(rf"{self._mark}(\d+)\.")
        self._marked: list[ProcessedImage] = []
        self.shown: list[ProcessedImage] = []
        """In the order in which the template is given them."""

    def mark(self, turn: Turn) -> Turn:
        if not any(isinstance(each, SeenImage) for each in turn.blocks):
            return turn
        if not self._traits.image_text:
            raise InputError(
                f"the chat template does not write {self._placeholder} for an image. Give one "
                "that does with --chat-template"
            )
        text = ""
        for is_image, run in itertools.groupby(turn.blocks, lambda e: isinstance(e, SeenImage)):
            blocks = list(run)
            marks = (self._new_mark(each) for each in blocks if isinstance(each, SeenImage))
            text += "".join(marks) if is_image else Turn(turn.role, blocks).text
        others = [each for each in turn.blocks if isinstance(each, Thought | ToolCall)]
        return replace(turn, blocks=[Text(text), *others])

    def as_parts(self, message: Json) -> Json:
        """Where the template would drop an image part, the text gets what it writes for one."""
        content = message["content"]
        if not isinstance(content, str) or self._mark not in content:
            return message
        pieces = self._pattern.split(content)
        texts, images = pieces[::2], [self._marked[int(each)] for each in pieces[1::2]]
        self.shown += images
        place = self._traits.image_places.get(message["role"])
        if place is None:
            return message | {"content": self._traits.image_text.join(texts)}
        if place == "apart":  # Texts that it ran together could spell a token that marks a turn.
            texts = ["\n".join(filter(None, texts)), *[""] * len(images)]
        parts = [part for text in texts for part in (text_part(text), IMAGE_PART)][:-1]
        return message | {"content": [each for each in parts if each != text_part("")]}

    def expand(self, prompt: str) -> str:
        """Gives each placeholder that the template wrote its image's tokens."""
        if not self._marked:
            return prompt
        first, *rest = prompt.split(self._placeholder)
        if not len(rest) == len(self.shown) == len(self._marked):
            raise InputError(
                f"the chat template shows {len(rest)} images where the conversation has "
                f"{len(self._marked)}"
            )
        pairs = zip(self.shown, rest, strict=True)
        return first + "".join(image.text + text for image, text in pairs)

    def _new_mark(self, image: SeenImage) -> str:
        self._marked.append(image.processed)
        return f"{self._mark}{len(self._marked) - 1}."
