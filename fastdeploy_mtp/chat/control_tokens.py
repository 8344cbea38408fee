"""Keeps a message from forging a turn: only the template may write the tokens that mark one."""

import functools
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fastdeploy_mtp.text.tokenizer import Tokenizer

_LOOKS_LIKE_CONTROL = re.compile(r"</?[|\N{FULLWIDTH VERTICAL LINE}].+>")


class ControlTokens:
    """Those in a message are swapped for stand-ins while the template runs, and then spelt out."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_text: str,
        format_tags: Collection[str],
        image_tokens: Collection[str] = (),
    ) -> None:
        # Vocabularies often leave these unmarked, among added tokens that are ordinary words.
        self._ids = tokenizer.special_ids | {
            text: token_id
            for text, token_id in tokenizer.added_ids.items()
            if text in format_tags
            or text in image_tokens
            or _LOOKS_LIKE_CONTROL.fullmatch(text)
            or (text[:1] + text[-1:] in ("<>", "[]") and text in template_text)
        }
        self._tokenizer, self._format_tags = tokenizer, format_tags
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._mark = secrets.token_hex(16)
        self._texts = {str(token_id): text for text, token_id in self._ids.items()}

    def escape(self, value: Any, keeps_format_tags: bool = False) -> Any:
        """For text, or JSON that holds text."""

        def stand_in(found: re.Match[str]) -> str:
            is_kept = keeps_format_tags and found[0] in self._format_tags
            return found[0] if is_kept else f"{self._mark}{self._ids[found[0]]}."

        if isinstance(value, str):
            return self._pattern.sub(stand_in, value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def restore(self, text: str) -> str:
        return re.sub(rf"{self._mark}(\d+)\.", lambda found: self._texts.get(found[1], ""), text)

    def encode(self, escaped: str) -> list[int]:
        if self._mark not in escaped:
            return self._tokenizer.encode(escaped, add_special_tokens=False)
        token_ids: list[int] = []
        for index, piece in enumerate(self._pattern.split(escaped)):
            token_ids += [self._ids[piece]] if index % 2 else self._spell_out(self.restore(piece))
        return token_ids

    @functools.cached_property
    def _spell_out(self) -> Callable[[str], list[int]]:
        return self._tokenizer.literal_encoder(self._ids)
