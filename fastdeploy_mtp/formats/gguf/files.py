"""Tells GGUF files apart by their names: the parts of one model, and the models of one folder."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from fastdeploy_mtp.errors import InputError

_PART = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I)
_TYPE = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9]\w*|(?:MX|NV)FP4\w*|B?FP?16|FP?32)\b", re.I)


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:  # Ollama's files are named by their digests.
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def part_names(name: str) -> list[str]:
    """Those of the whole model, given that of any part."""
    if not (part := _PART.fullmatch(name)) or not (count := int(part["count"])):
        return [name]
    return [f"{part['stem']}-{i + 1:05}-of-{count:05}{part['suffix']}" for i in range(count)]


def type_tag(name: str) -> str | None:
    """Such as Q4_K_M."""
    return next((each.upper() for each in reversed(_TYPE.findall(name))), None)


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each. One that is there both whole and split counts once."""
    by_stem: dict[str, str] = {}
    for name in sorted(filter(_is_model, names), key=len):
        part = _PART.fullmatch(name)
        by_stem.setdefault(part["stem"] if part else name[: -len(".gguf")], part_names(name)[0])
    return sorted(by_stem.values())


def _is_model(path: str) -> bool:
    """Image encoders, MTP layers and importance matrices are published as GGUF too."""
    name = PurePosixPath(path).name.lower()
    is_companion = "mmproj" in name or name.startswith(("mtp-", "."))
    is_matrix = "imatrix" in name and not type_tag(name)
    return name.endswith(".gguf") and not is_companion and not is_matrix


def first_part(path: Path) -> Path:
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := next((each for each in parts if not each.exists()), None):
        raise InputError(f"{missing} is missing. It is one of the model's {len(parts)} parts")
    return parts[0]


def only_model_in(folder: Path) -> Path | None:
    names = models_among(each.name for each in folder.glob("*"))
    if len(names) > 1:
        raise InputError(f"{folder} holds several GGUF models. Name one: {', '.join(names)}")
    return first_part(folder / names[0]) if names else None
