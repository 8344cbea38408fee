"""Carries text from the target's tokens to a draft model's, and its guesses back."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fastdeploy_mtp.formats.tokenizer import read_tokenizer
from fastdeploy_mtp.models.draft_model import DraftModel
from fastdeploy_mtp.text.tokenizer import Tokenizer

_UNSETTLED_TOKENS = 2  # Later text may change how the last ones are split.
_LONGEST_CHARACTER = 4


@dataclass(slots=True)
class DraftText:
    """A request's text, for the draft model."""

    token_ids: list[int] = field(default_factory=list)  # It only grows.
    rest: bytes = b""  # what follows them, and may yet be split otherwise
    num_read: int = 0  # of the target's tokens


class Translator(ABC):
    token_of_column: np.ndarray
    """The target's token for each of the draft model's."""

    def __init__(self, image_token_id: int | None) -> None:
        self._image_token_id = image_token_id

    def read(self, text: DraftText, token_ids: Sequence[int]) -> None:
        """Takes in what is new among the target's tokens. Images are left out."""
        new = [each for each in token_ids[text.num_read :] if each != self._image_token_id]
        text.num_read = len(token_ids)
        if new:
            self._append(text, new)

    @abstractmethod
    def after(self, text: DraftText, drafts: Sequence[int]) -> tuple[int, ...]:
        """The draft model's tokens from `text.token_ids` up to the end of the target's drafts."""

    def joined(self, first: int, second: int) -> int | None:
        """The one token that the target would write in place of these two."""
        return None

    @abstractmethod
    def _append(self, text: DraftText, token_ids: list[int]) -> None: ...


class SameTokens(Translator):
    """Models of one family, whose tables may be padded to different sizes."""

    def __init__(self, size: int, target_size: int, image_token_id: int | None) -> None:
        super().__init__(image_token_id)
        self._size = size
        self.token_of_column = np.minimum(np.arange(size, dtype=np.int32), target_size - 1)

    def after(self, text: DraftText, drafts: Sequence[int]) -> tuple[int, ...]:
        return tuple(each for each in drafts if each < self._size)

    def _append(self, text: DraftText, token_ids: list[int]) -> None:
        text.token_ids += self.after(text, token_ids)


class ThroughBytes(Translator):
    """A token that the target lacks stands for the longest of the target's that begins it."""

    def __init__(
        self, model: DraftModel, own: Tokenizer, target: Tokenizer, image_token_id: int | None
    ) -> None:
        super().__init__(image_token_id)
        self._tokenizer, self._size = own, model.decoder.config.vocab_size
        self._own_bytes = list(map(own.token_bytes, range(self._size)))
        self._bytes = list(map(target.token_bytes, range(model.target_vocab_size)))
        self._token_of = {piece: at for at, piece in reversed(list(enumerate(self._bytes)))}
        self.token_of_column = np.array(list(map(self._first_token, self._own_bytes)), np.int32)
        # SentencePiece puts a space before a text, so there each is encoded after a line break.
        adds_space = b"".join(map(own.token_bytes, own.encode("a", add_special_tokens=False)))
        self._lead = "" if adds_space == b"a" else "\n"
        self._lead_length = len(own.encode(self._lead, add_special_tokens=False))
        self._opening = own.encode("")[:1]

    def after(self, text: DraftText, drafts: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._encode(text, drafts)[0])

    def joined(self, first: int, second: int) -> int | None:
        found = self._token_of.get(self._bytes[first] + self._bytes[second])
        return None if found == first else found

    def _append(self, text: DraftText, token_ids: list[int]) -> None:
        own, unfinished = self._encode(text, token_ids)
        end = max(0, len(own) - _UNSETTLED_TOKENS)
        for _ in range(_LONGEST_CHARACTER):
            if end and (self._own_bytes[own[end]] or b" ")[0] & 0xC0 == 0x80:
                end -= 1  # That token begins inside a character.
        if not text.token_ids:  # A pass needs a real token to go on from.
            end = end or len(own)
            text.token_ids += self._opening if own[:1] != self._opening else []
        text.token_ids += own[:end]
        text.rest = b"".join(self._own_bytes[each] for each in own[end:]) + unfinished

    def _encode(self, text: DraftText, token_ids: Sequence[int]) -> tuple[list[int], bytes]:
        """Also returns the bytes of an unfinished last character."""
        data = text.rest + b"".join(self._bytes[each] for each in token_ids)
        decoded, length = codecs.utf_8_decode(data, "ignore", False)
        own = self._tokenizer.encode(self._lead + decoded, add_special_tokens=False)
        return [each for each in own[self._lead_length :] if each < self._size], data[length:]

    def _first_token(self, piece: bytes) -> int:
        beginnings = (self._token_of.get(piece[:end]) for end in range(len(piece), 0, -1))
        return next((each for each in beginnings if each is not None), 0)


def create_translator(model: DraftModel, image_token_id: int | None) -> Translator:
    folders = model.tokenizer_folder, model.target_tokenizer_folder
    if read_tokenizer(folders[0]) != read_tokenizer(folders[1]):
        own, target = map(Tokenizer, folders)
        if not own.has_ids_of(target):
            return ThroughBytes(model, own, target, image_token_id)
    return SameTokens(model.decoder.config.vocab_size, model.target_vocab_size, image_token_id)
