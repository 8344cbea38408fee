"""The files in a model's folder. A GGUF file stands for a whole folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.files import is_gguf
from fastdeploy_mtp.formats.text_files import read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FASTDEPLOY_SCALES = "kv_cache_scale.json"
MODEL_CARD = "README.md"
MODELOPT_CONFIG = "hf_quant_config.json"
MTP_FOLDER = "mtp"
PROBE_FILE = "probe.safetensors"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
SENTENCEPIECE_FILES = ("tokenizer.model", "sentencepiece.bpe.model")
TOKENIZER_FILES = ("tokenizer.json", *SENTENCEPIECE_FILES, "vocab.json")  # by preference
TORCH_WEIGHTS = "pytorch_model.bin"  # It is read only for a published drafter.
_WEIGHT_FILES = ("model.safetensors", "model_state.pdparams")  # likewise


def read_settings(folder: Path, name: str, *, required: bool = True) -> dict[str, Any]:
    """One of the model's JSON files."""
    if is_gguf(folder):
        from fastdeploy_mtp.formats.gguf.settings import settings_as_in

        return settings_as_in(name, folder)
    return read_json(folder / name, required=required)


def settings_path(folder: Path, name: str) -> Path:
    """The file to blame for a fault in those settings."""
    return folder if is_gguf(folder) else folder / name


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with what ModelOpt keeps in a file of its own as `quantization_config`."""
    settings = read_settings(folder, "config.json")
    declared = settings.get("quantization_config")
    if isinstance(declared, dict) and declared.get("quant_method") not in (None, "modelopt"):
        return settings
    modelopt = read_json(folder / MODELOPT_CONFIG, required=False)
    if not isinstance(given := modelopt.get("quantization", modelopt), dict):
        raise InputError(f"{folder / MODELOPT_CONFIG}: quantization must be a JSON object")
    if algorithm := given.get("quant_algo"):  # There is none if only the KV cache is quantised.
        settings["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}
    return settings


def published_drafter(settings: dict[str, Any]) -> str | None:
    """The kind of drafter that a config.json describes, such as eagle3. Not all are supported."""
    if kind := settings.get("speculators_model_type"):
        return str(kind)
    named = str(settings.get("architectures")).lower()
    by_name = (each for each in ("dspark", "dflash2", "dflash", "eagle3") if each in named)
    if "dflash_config" in settings:
        return next(by_name, "dflash")
    # EAGLE-3's own heads pass for Llama. Ours have a draft vocabulary too.
    is_eagle3 = "draft_vocab_size" in settings and "base_fingerprint" not in settings
    return next(by_name, "eagle3" if is_eagle3 else None)


def weight_files(folder: Path) -> list[Path]:
    listed = listed_weight_files(folder)
    return listed or _loose_weight_files(folder)


def has_own_weights(folder: Path) -> bool:
    return (folder / "config.json").exists() and bool(weight_files(folder))


def holds_adapter(folder: Path) -> bool:
    """An adapter's config alone, beside a model's weights, is left over from merging."""
    return (folder / ADAPTER_CONFIG).exists() and (
        any(folder.glob("adapter_model.*")) or not has_own_weights(folder)
    )


def _loose_weight_files(folder: Path) -> list[Path]:
    others = PROBE_FILE, ADAPTER_WEIGHTS
    found = [path for path in folder.glob("*.safetensors") if path.name not in others]
    return sorted(found or folder.glob("model*.pdparams"))


def listed_weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if files := set(_read_index(folder, name).values()):
            return sorted(files)
    return []


def shards_holding_only(folder: Path, is_wanted: Callable[[str], bool]) -> set[Path]:
    """By the index, so they need not exist. `is_wanted` is given the tensors' names."""
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            break
        if shards := _read_index(folder, name):
            return set(shards.values()) - {shards[each] for each in shards if not is_wanted(each)}
    return set()


def _read_index(folder: Path, name: str) -> dict[str, Path]:
    """Each tensor's file."""
    path = folder / f"{name}.index.json"
    shards = read_json(path, required=False).get("weight_map", {})
    if not isinstance(shards, dict) or not all(isinstance(each, str) for each in shards.values()):
        raise InputError(f"{path}: weight_map must give a file's name for each tensor")
    paths = {each: folder / each for each in set(shards.values())}
    return {tensor: paths[each] for tensor, each in shards.items()}
