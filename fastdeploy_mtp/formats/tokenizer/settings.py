"""What the small files beside a tokenizer say about its special and added tokens."""

from pathlib import Path
from typing import Any

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.model_folder import read_settings
from fastdeploy_mtp.formats.text_files import read_json


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    return {
        **read_settings(folder, "special_tokens_map.json", required=False),
        **read_settings(folder, "tokenizer_config.json", required=False),
    }


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as `eos_token`."""
    return {
        name: _text(token)
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def add_listed_tokens(folder: Path, vocabulary: dict[str, int]) -> dict[str, bool]:
    """Puts the added tokens into `vocabulary`, and says whether each is special."""
    settings, added = read_tokenizer_settings(folder), {}
    by_text = read_json(folder / "added_tokens.json", required=False)
    try:
        for text, token_id in by_text.items():
            vocabulary[text], added[text] = int(token_id), False
        for token_id, token in settings.get("added_tokens_decoder", {}).items():
            vocabulary[_text(token)], added[_text(token)] = int(token_id), token["special"]
        special = [
            *named_tokens(settings).values(),
            *(settings.get("additional_special_tokens") or []),
        ]
        return added | {text: True for text in map(_text, special) if text in vocabulary}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the added tokens in {folder} are malformed: {error!r}") from None


def _text(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token
