"""Text to token ids and back."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import tokenizers

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.tokenizer import find_tokenizer, read_tokenizer


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path, self._source = find_tokenizer(folder), read_tokenizer(folder)
        self._tokenizer = self._load()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = {token.content: index for index, token in added.items() if token.special}
        self.added_ids = {token.content: index for index, token in added.items()}
        self._is_added = set(added)
        self._decoder = self._tokenizer.decoder
        self._is_byte_level = "ByteLevel" in str(self._decoder)
        self.has_byte_fallback = "ByteFallback" in str(self._decoder)

    def _load(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._source)
        except Exception as error:  # The library raises nothing more specific.
            raise InputError(f"{self._path} is not a tokenizer: {error}") from None
        # Fine-tuning tools often save these switched on.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @property
    def size(self) -> int:
        return self._tokenizer.get_vocab_size()

    @functools.cached_property
    def longest_token(self) -> int:
        """No token stands for more characters."""
        return max(map(len, self._tokenizer.get_vocab()))

    def has_ids_of(self, other: "Tokenizer") -> bool:
        """Whether the two differ at most in their added tokens."""
        own, others = (each._tokenizer.get_vocab(with_added_tokens=False) for each in (self, other))
        return own == others

    def added_id(self, text: str) -> int | None:
        """The token that was added to the vocabulary for this text, special or not."""
        return self.added_ids.get(text)

    def token_id(self, text: str) -> int | None:
        return self._tokenizer.token_to_id(text)

    def token_name(self, token_id: int) -> str | None:
        return self._tokenizer.id_to_token(token_id)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def literal_encoder(self, added_tokens: Iterable[str] = ()) -> Callable[[str], list[int]]:
        """A function that spells out these, and special tokens, as ordinary text."""
        tokenizer = self._load()
        tokenizer.add_special_tokens(list(added_tokens))
        tokenizer.encode_special_tokens = True
        return lambda text: _encode(tokenizer, text, False)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token_id: int, *, is_first: bool = False) -> bytes:
        """What the token stands for, even if that is only part of a character.

        SentencePiece drops the space before the first token of a text.
        """
        if not (piece := self._tokenizer.id_to_token(token_id)):
            return b""
        if self._is_byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            raw = bytes(_BYTE_OF_CHARACTER[character] for character in piece)
            # An added token is whole text, so an "é" in it is not the byte that is written so.
            is_broken = token_id in self._is_added and raw.decode(errors="ignore").encode() != raw
            return piece.encode() if is_broken else raw
        if self.has_byte_fallback and re.fullmatch(r"<0x[89A-Fa-f][0-9A-Fa-f]>", piece):
            return bytes.fromhex(piece[3:5])
        # Decoders treat the ends of a text differently, so the piece is given neighbours.
        join = self._decoder.decode if self._decoder else " ".join
        before = [] if is_first else ["a"]
        after = join(["a", "a"])[1:]
        return join([*before, piece, "a"])[len(before) :].removesuffix(after).encode()


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_alphabet()


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode: {error.reason}") from None


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    check_unicode("the prompt", text)
    # Only the batch call releases the interpreter lock, which other streams need.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
