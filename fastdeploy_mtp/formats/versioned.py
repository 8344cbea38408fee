"""JSON files that carry the name and version of their format."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_json

Contents = TypeVar("Contents")


@dataclass(frozen=True)
class FileFormat(Generic[Contents]):
    name: str
    version: int  # Earlier versions only lack fields, whose defaults give their meaning.
    contents: type[Contents]
    command: str  # that writes it

    def read(self, path: Path) -> Contents:
        return self.convert(read_json(path), path)

    def convert(self, settings: dict[str, Any], path: Path) -> Contents:
        if settings.get("format") != self.name:
            raise InputError(f"{path} was not written by `fastdeploy-mtp {self.command}`")
        if settings.get("format_version") not in range(1, self.version + 1):
            raise InputError(
                f"{path} has format_version {settings.get('format_version')}, but this release "
                f"reads up to version {self.version}. Upgrade fastdeploy-mtp"
            )
        try:
            return msgspec.convert(settings, self.contents)
        except msgspec.ValidationError as error:
            raise InputError(f"{path}: {error}") from None

    def settings(self, contents: Contents) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version} | msgspec.to_builtins(contents)

    def write(self, path: Path, contents: Contents) -> None:
        write_whole(path, _layout(self.settings(contents)) + b"\n")


def _layout(value: object, indent: bytes = b"\n") -> bytes:
    """JSON with a line for each key. Lists stay on one line, as some hold hundreds of numbers."""
    if not isinstance(value, dict) or not value:
        return msgspec.json.encode(value)
    inner = indent + b"  "
    lines = [inner + _layout(key) + b": " + _layout(each, inner) for key, each in value.items()]
    return b"{" + b",".join(lines) + indent + b"}"


def write_whole(path: Path, data: bytes) -> None:
    """Leaves the old file or the new one, never a part, however the process ends."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
