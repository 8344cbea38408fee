"""Finds a model's folder, on disk or on the Hugging Face Hub."""

import functools
import os
import re
from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.model_folder import (
    FASTDEPLOY_SCALES,
    MTP_FOLDER,
    PROBE_FILE,
    TOKENIZER_FILES,
    listed_weight_files,
)
from fastdeploy_mtp.formats.text_files import read_json

_SETTINGS_FILES = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    FASTDEPLOY_SCALES,
    PROBE_FILE,
    "model*.index.json",
    f"{MTP_FOLDER}/*.json",
]
_OLDER_TOKENIZER_FILES = [*TOKENIZER_FILES, "merges.txt", "added_tokens.json"]
_GGUF_ADVICE = "GGUF is not supported. Use the model's safetensors release"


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
        if not (files := listed_weight_files(each)) or not all(map(Path.exists, files)):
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
