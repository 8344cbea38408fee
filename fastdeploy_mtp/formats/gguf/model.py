"""The metadata and tensors of a GGUF model, over all of its parts."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.files import first_part, part_names
from fastdeploy_mtp.formats.gguf.reader import Strings, read_header
from fastdeploy_mtp.formats.gguf.tensor import GgufTensor

_REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class GgufModel:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]  # by their names in the file

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key not in self.metadata:
            if default is _REQUIRED:
                raise InputError(f"{self.path} lacks {key}")
            return default
        value = self.metadata[key]
        if isinstance(value, Strings) and kind == list[str]:
            return value.decode()
        if isinstance(value, Strings | np.ndarray):
            value = value.decode() if isinstance(value, Strings) else value.tolist()
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"{self.path}: {key}: {error}") from None

    def has(self, name: str, block: int) -> bool:
        return f"blk.{block}.{name}" in self.tensors


def open_model(path: Path) -> GgufModel:
    """The headers are read once, unless a file changes."""
    paths = tuple(map(first_part(path).with_name, part_names(path.name)))
    return _open(paths, tuple((each.st_size, each.st_mtime_ns) for each in map(Path.stat, paths)))


@functools.lru_cache(maxsize=2)
def _open(paths: tuple[Path, ...], _versions: object) -> GgufModel:
    parts = []
    tensors: dict[str, GgufTensor] = {}
    for index, path in enumerate(paths):
        metadata, listed = read_header(path)
        parts.append(part := GgufModel(path, metadata, tensors))
        place = part.get("split.no", int, 0) + 1, part.get("split.count", int, 1) or 1
        if place != (index + 1, len(paths)):
            raise InputError(
                f"{path} is part {place[0]} of {place[1]}, so its name must end in "
                f"-{place[0]:05}-of-{place[1]:05}.gguf"
            )
        for tensor in listed:
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise InputError(f"{tensor.name} is in both {other.path} and {path}")
    for part in parts:
        if (count := part.get("split.tensors.count", int, len(tensors))) != len(tensors):
            raise InputError(
                f"{part.path} is part of a model with {count} tensors, but the parts hold "
                f"{len(tensors)}"
            )
    return parts[0]
