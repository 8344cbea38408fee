"""Checks prompts and chats, and turns them into token ids."""

import copy
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from fastdeploy_mtp.chat.answer_format import AnswerFormat
from fastdeploy_mtp.chat.conversation import Attachment, Conversation
from fastdeploy_mtp.chat.image_reader import ImageReader, ReadImages, Room, TooManyImagesError
from fastdeploy_mtp.chat.messages import refuse_images
from fastdeploy_mtp.chat.template import ChatTemplate
from fastdeploy_mtp.config import EngineConfig, refuse_unknown
from fastdeploy_mtp.engine.request import allowed_cuts
from fastdeploy_mtp.errors import InputError, PromptTooLongError
from fastdeploy_mtp.formats.gguf.files import is_gguf
from fastdeploy_mtp.ipc.messages import ImageInput
from fastdeploy_mtp.media.processor import ProcessedImage
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.vision.spec import VisionSpec
from fastdeploy_mtp.sampling_params import check_number
from fastdeploy_mtp.text.tokenizer import Tokenizer, check_unicode

PromptInput = str | Sequence[int] | Mapping[str, Any]
_PROMPT_KEYS = ["prompt", "prompt_token_ids", "attention_mask_offset", "cache_salt"]
_SHORT_TEXT = 10_000
_LONGEST_TO_TRUNCATE = 8 << 20  # All of it is tokenized, and a body with images may be far larger.


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    attention_mask_offset: list[int] | None = None
    cache_salt: str = ""
    answer: AnswerFormat = field(default_factory=AnswerFormat)
    thinking_budget: int | None = None
    ignores_reasoning: bool = False
    images: list[ImageInput] = field(default_factory=list)
    left_out: Sequence[str] = ()  # the types of the parts that the model does not get

    @property
    def image_bytes(self) -> int:
        return sum(len(image.pixels) for image in self.images)


class Truncation(NamedTuple):
    length: int
    side: Literal["left", "right"]  # where tokens are dropped

    def apply(self, token_ids: Any) -> Any:
        return token_ids[-self.length :] if self.side == "left" else token_ids[: self.length]

    def apply_with_images(
        self, token_ids: list[int], images: Sequence[ImageInput]
    ) -> tuple[list[int], list[ImageInput]]:
        """A tile that would be cut through is dropped whole."""
        start = max(0, len(token_ids) - self.length) if self.side == "left" else 0
        end = start + self.length
        for image in images:
            start = image.end if image.offset < start < image.end else start
            end = image.offset if image.offset < end < image.end else end
        kept = (each for each in images if start <= each.offset and each.end <= end)
        moved = [msgspec.structs.replace(each, offset=each.offset - start) for each in kept]
        return token_ids[start:end], moved


class PromptBuilder:
    def __init__(
        self,
        folder: Path,
        model: ModelConfig,
        config: EngineConfig,
        template_folder: Path | None = None,
        vision: VisionSpec | None = None,
    ) -> None:
        self.tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(folder, self.tokenizer, config, template_folder, vision)
        self._images = ImageReader(vision, self.tokenizer, config) if vision else None
        self.max_images = config.max_images if vision else 0
        self._why_no_images = "--limit-mm-per-prompt allows no image"
        if config.max_images:
            self._why_no_images = "this model's files hold no image encoder that we can run"
            if is_gguf(folder):
                self._why_no_images = "a GGUF file serves no images, even beside its mmproj file"
        self.vocab_size = model.vocab_size
        self.max_model_len = config.max_model_len or model.max_position_embeddings
        self.max_step_tokens = config.device_options().max_num_batched_tokens
        self._truncation: Truncation | None = None

    def truncating(self, truncation: Truncation) -> "PromptBuilder":
        """A builder that cuts prompts short, however long they are."""
        builder = copy.copy(self)
        builder._truncation = truncation
        return builder

    def chat(self, conversation: Conversation, cache_salt: str | None = None) -> Prompt:
        return self._chat(conversation, cache_salt, {})

    def _chat(self, conversation: Conversation, salt: str | None, known: ReadImages) -> Prompt:
        turns, salt = conversation.turns, _checked_salt(salt)
        if self._images:
            room = Room(*self._truncation) if self._truncation else Room(self.max_model_len)
            turns = self._images.read(turns, room, known)
        else:
            refuse_images(turns, self._why_no_images)
        chat = self.template.encode(replace(conversation, turns=turns), self.check_length)
        return replace(
            self._with_images(chat.token_ids, chat.images, salt),
            text=chat.text,
            answer=chat.answer,
            thinking_budget=chat.thinking_budget,
            ignores_reasoning=chat.ignores_reasoning,
            left_out=[e.kind for turn in turns for e in turn.blocks if isinstance(e, Attachment)],
        )

    def _with_images(self, token_ids: list[int], shown: list[ProcessedImage], salt: str) -> Prompt:
        given: dict[str, Any] = {"prompt_token_ids": token_ids, "cache_salt": salt}
        if not (self._images and shown):
            return self.plain(given)
        images = self._images.processor.locate(token_ids, shown, salt)
        if self._truncation:
            token_ids, images = self._truncation.apply_with_images(token_ids, images)
        offsets = self._images.processor.attention_mask_offset(images, len(token_ids))
        given |= {"prompt_token_ids": token_ids, "attention_mask_offset": offsets}
        return replace(self.plain(given), images=images)

    def recent_chat(self, conversation: Conversation, room: int, cache_salt: str | None) -> Prompt:
        """Leaves out the oldest exchanges, until there is `room` for an answer or one is left."""
        turns = conversation.turns
        starts = [at for at, turn in enumerate(turns) if turn.role == "user"] or [0]
        known: ReadImages = {}

        def build(start: int) -> Prompt:
            kept = [each for each in turns[:start] if each.role in ("system", "developer")]
            recent = replace(conversation, turns=[*kept, *turns[start:]])
            return self._chat(recent, cache_salt, known)

        def fits(start: int) -> bool:
            try:
                return len(build(start).token_ids) + room <= self.max_model_len
            except (PromptTooLongError, TooManyImagesError):
                return False

        starts = [0, *starts]
        return build(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])

    def plain(self, given: PromptInput, add_special_tokens: bool = True) -> Prompt:
        if not isinstance(given, Mapping):
            given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
        refuse_unknown("prompt key", given, _PROMPT_KEYS)
        text, token_ids = given.get("prompt"), given.get("prompt_token_ids")
        if (text is None) == (token_ids is None) or not isinstance(text, str | None):
            raise InputError('a prompt needs either "prompt" text or "prompt_token_ids"')
        if text is not None:
            self.check_length(text)
            token_ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if self._truncation and len(token_ids or ()) > self._truncation.length:
            text, token_ids = None, self._truncation.apply(token_ids)
        if not (token_ids := self.token_ids("prompt", token_ids)):
            raise InputError("the prompt is empty")
        salt = _checked_salt(given.get("cache_salt"))
        offsets = self._mask_offsets(given.get("attention_mask_offset"), len(token_ids))
        return Prompt(text, token_ids, offsets, salt)

    def token_ids(self, name: str, values: object) -> list[int]:
        return _integers(f"a token id in {name}", values, self.vocab_size - 1)

    def check_length(self, text: str) -> None:
        """Spares the tokenizer a text that cannot fit."""
        if len(text) <= (_LONGEST_TO_TRUNCATE if self._truncation else _SHORT_TEXT):
            return
        if (fewest := len(text) // self.tokenizer.longest_token) > self.max_model_len:
            detail = f"the prompt has {len(text):,} characters, which is far beyond that"
            raise PromptTooLongError(fewest, self.max_model_len, detail)

    def _mask_offsets(self, given: object, length: int) -> list[int] | None:
        if given is None:
            return None
        offsets = _integers("attention_mask_offset", given, length - 1)
        if len(offsets) != length:
            raise InputError(
                f"attention_mask_offset has {len(offsets)} entries for {length} tokens"
            )
        for position, last_visible in enumerate(offsets):
            if last_visible < position:
                raise InputError(f"attention_mask_offset hides token {position} from itself")
        widest = max(end - start for start, end in pairwise(allowed_cuts(offsets)))
        if widest > self.max_step_tokens:
            raise InputError(
                f"attention_mask_offset has a bidirectional block of {widest} tokens, which must "
                f"fit one step, but max_num_batched_tokens is {self.max_step_tokens}"
            )
        return offsets


def _checked_salt(given: object) -> str:
    if not isinstance(salt := given or "", str):
        raise InputError("cache_salt must be a string")
    check_unicode("cache_salt", salt)
    return salt


def _integers(name: str, values: object, most: int) -> list[int]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise InputError(f"{name} must come in a list of integers, not {type(values).__name__}")
    for value in values:
        if type(value) is not int or not 0 <= value <= most:
            check_number(name, value, Integral, 0, most)
    return list(map(int, values))
