"""Finds a model's folder, and reads the small files in it."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from fastdeploy_mtp.errors import InputError

FASTDEPLOY_SCALES = "kv_cache_scale.json"
MTP_FOLDER = "mtp"
PROBE_FILE = "probe.safetensors"
SENTENCEPIECE_FILES = ("tokenizer.model", "sentencepiece.bpe.model")
TOKENIZER_FILES = ("tokenizer.json", *SENTENCEPIECE_FILES, "vocab.json")  # by preference
_WEIGHT_FILES = ("model.safetensors", "model_state.pdparams")  # likewise
_SETTINGS_FILES = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.j*",
    FASTDEPLOY_SCALES,
    PROBE_FILE,
    "model*.index.json",
    f"{MTP_FOLDER}/*.json",
]
_OLDER_TOKENIZER_FILES = [*TOKENIZER_FILES, "merges.txt", "added_tokens.json"]
_GGUF_ADVICE = "GGUF is not supported. Use the model's safetensors release"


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


def weight_files(folder: Path) -> list[Path]:
    listed = _listed_weight_files(folder)
    return listed or _loose_weight_files(folder)


def _loose_weight_files(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("*.safetensors") if path.name != PROBE_FILE]
    return sorted(found or folder.glob("model*.pdparams"))


def _listed_weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        shards = read_json(folder / f"{name}.index.json", required=False).get("weight_map", {})
        if files := {folder / each for each in shards.values()}:
            return sorted(files)
    return []


def locate(model: str, *, weights: bool = True) -> Path:
    """The folder for a path or a hub name, downloading what is missing."""
    folder = Path(model).expanduser()
    if model.lower().endswith("gguf") and not (folder / "config.json").exists():
        raise InputError(f"{model}: {_GGUF_ADVICE}")
    if folder.is_file():
        raise InputError(f"{model} is a file; give the folder that holds config.json")
    if not folder.is_dir():
        if model.count("/") > 1 or model.startswith((".", "/", "~")):
            raise InputError(f"the folder {model} does not exist")
        folder = _download(model, weights)
    has_config = (folder / "config.json").exists()
    has_own_weights = has_config and any(
        each for form in ("safetensors", "pdparams") for each in folder.glob(f"model*.{form}*")
    )
    if (folder / "adapter_config.json").exists() and not has_own_weights:
        raise InputError(f"{model} is a LoRA adapter. Merge it into its base model first")
    if not has_config and any(folder.glob("*.gguf")):
        raise InputError(f"{model}: {_GGUF_ADVICE}")
    return folder.absolute()


def hub_name(folder: Path) -> str | None:
    """The name of the model, if the folder is in Hugging Face's cache."""
    cached = re.fullmatch(r".*/models--([^/]+)/snapshots/[^/]+", folder.as_posix())
    return cached[1].replace("--", "/") if cached else None


def _is_complete(folder: Path) -> bool:
    for each in [folder, *folder.glob(f"{MTP_FOLDER}/")]:
        if not (files := _listed_weight_files(each)) or not all(map(Path.exists, files)):
            return False
    config = read_json(folder / "config.json", required=False)
    is_head = "base_fingerprint" in config
    return bool(config) and (is_head or any((folder / name).exists() for name in TOKENIZER_FILES))


def _download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    download = functools.partial(
        snapshot_download, model, cache_dir=os.environ.get("FD_MODEL_CACHE") or None
    )
    try:
        # A complete copy starts at once, and starts offline.
        folder = Path(download(local_files_only=True, allow_patterns=_SETTINGS_FILES))
        if _is_complete(folder):
            return folder
    except (OSError, ValueError):
        pass
    try:
        safetensors = ["model*.safetensors", f"{MTP_FOLDER}*.safetensors"] * weights
        folder = Path(download(allow_patterns=_SETTINGS_FILES + safetensors))
        # The older forms are often published beside the newer.
        older = [] if (folder / "tokenizer.json").exists() else _OLDER_TOKENIZER_FILES
        if weights and not any(folder.glob("*.safetensors")):
            older = [*older, "model*.pdparams", f"{MTP_FOLDER}/*.pdparams"]
        return Path(download(allow_patterns=older)) if older else folder
    except Exception as error:  # The hub client passes on its HTTP library's own errors.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{model!r} is not a folder, and could not be downloaded from Hugging Face: {reason}"
        ) from None
