"""Reads an image part, in the shape of any API, of vLLM or of transformers.

Nothing is refused here: whether a bad one may end a request depends on the model and the turn.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import PIL.Image

from fastdeploy_mtp.chat.conversation import Attachment, Image, ImageSource
from fastdeploy_mtp.media.sources import scheme_of


def read_attachment(part: Mapping[str, Any]) -> Attachment:
    """For any part that is not text."""
    kind = part["type"]
    if kind not in ("image_url", "input_image", "image_pil", "image"):
        return Attachment(kind)
    inner = part.get("image_url")
    detail = inner.get("detail") if isinstance(inner, Mapping) else None
    return Image(kind, source=_source(part), detail=str(detail or part.get("detail") or "auto"))


def _source(part: Mapping[str, Any]) -> ImageSource | None:
    match {key: value for key, value in part.items() if value is not None}:
        case {"image_pil": PIL.Image.Image() as image} | {"image": PIL.Image.Image() as image}:
            return image
        case {"image_url": {"url": str(url)} | str(url)} | {"source": {"url": str(url)}}:
            return url
        # Anthropic's, MCP's and transformers'
        case {"source": {"data": str(data)}} | {"data": str(data)} | {"base64": str(data)}:
            return data if scheme_of(data) == "data" else f"data:;base64,{data}"
        case {"image": place} | {"url": place} | {"path": place}:
            if isinstance(place, str) and scheme_of(place):
                return place
            return Path(place) if isinstance(place, str | os.PathLike) else None
    return None
