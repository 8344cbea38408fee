"""Reads what a tool returned. Clients pass it on as content parts, as text or as any JSON."""

import json
from collections.abc import Mapping

from fastdeploy_mtp.chat.conversation import Block, Text
from fastdeploy_mtp.chat.image_parts import read_attachment
from fastdeploy_mtp.errors import InputError

TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = (
    *("image_url", "audio_url", "video_url", "image_pil"),
    *("input_image", "input_audio", "input_file"),
)
# Tools use these words too, as in a folder's listing. Only a part has the data with it.
_AMBIGUOUS_PARTS = ("image", "audio", "file", "document")


def read_result(result: object) -> list[Block]:
    if result is None:
        return []
    return [_read_part(each) for each in (result if isinstance(result, list | tuple) else [result])]


def as_text(value: object) -> str:
    """For a call's arguments or result, which clients send as JSON or as its text."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a tool's arguments and results must be plain JSON: {error}") from None


def _read_part(part: object) -> Block:
    fields = part if isinstance(part, Mapping) else {}
    kind, text = fields.get("type"), fields.get("text")
    if kind in TEXT_PARTS and isinstance(text, str):
        return Text(text)
    if kind in _MEDIA_PARTS or (kind in _AMBIGUOUS_PARTS and {kind, "source", "data"} & {*fields}):
        return read_attachment(fields)
    return Text(as_text(part))
