"""Reads text and JSON files."""

import json
from pathlib import Path
from typing import Any

from fastdeploy_mtp.errors import InputError


def decode_text(data: bytes, source: str) -> str:
    """Reads text as editors save it: UTF-8 or UTF-16, with or without a BOM, any line ends."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a JSON object")
    return settings
