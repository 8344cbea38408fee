"""Finds a bundled head for weights that it was not trained on, such as a fine-tune's."""

import hashlib
import re
from pathlib import Path

import ml_dtypes
import yaml

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.gguf.files import is_gguf
from fastdeploy_mtp.formats.model_folder import ADAPTER_CONFIG, MODEL_CARD
from fastdeploy_mtp.formats.text_files import read_json, read_text
from fastdeploy_mtp.formats.trained_head import HeadConfig, read_head_config
from fastdeploy_mtp.loader import mtp_heads
from fastdeploy_mtp.loader.hub import hub_name
from fastdeploy_mtp.models.config import ModelConfig

_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)
# The start of the SHA-256 of each base's last norm in bf16, which quantising leaves as it is.
_BASE_OF_NORM = {
    "b1c3b88d13d30d19": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "da0b559bcdc1ca28": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


def means_bundled(head: str | None) -> bool:
    """A folder of that name comes first."""
    return head == "bundled" and not Path(head).is_dir()


def find_head_of_base(folder: Path, model: ModelConfig) -> Path | None:
    """Copies of a base go by many owners and paths, so only the last part of a name counts."""
    for path, head in _heads():
        if _suits(head, model) and _short_name(head.base_model) in _named_bases(folder):
            return path
    return None


def find_head_of_original(checkpoint: Checkpoint, model: ModelConfig) -> Path | None:
    """For a GGUF copy, whose name is often that of a training run or a commit."""
    if not is_gguf(checkpoint.folder):
        return None
    base = _BASE_OF_NORM.get(norm_digest(checkpoint))
    return next(
        (p for p, head in _heads() if head.base_model == base and _suits(head, model)), None
    )


def norm_digest(checkpoint: Checkpoint) -> str:
    gains = checkpoint.tensors["model.norm.weight"].read().astype(ml_dtypes.bfloat16)
    return hashlib.sha256(gains.tobytes()).hexdigest()[:16]


def find_head_of_same_shape(model: ModelConfig) -> Path:
    for path, head in _heads():
        if _suits(head, model):
            return path
    bases = " and ".join(head.base_model for _, head in _heads())
    raise InputError(
        f"no bundled head suits a model of {model.num_hidden_layers} layers with vocabulary and "
        f"hidden size {model.vocab_size, model.hidden_size}; they are for {bases}. Make one with "
        "`fastdeploy-mtp train-mtp`"
    )


def _heads() -> list[tuple[Path, HeadConfig]]:
    paths = sorted(mtp_heads.BUNDLED_HEADS.glob("*/config.json"))
    return [(path.parent, read_head_config(path.parent)) for path in paths]


def _suits(head: HeadConfig, model: ModelConfig) -> bool:
    same_sizes = (head.vocab_size, head.layer.hidden_size) == (model.vocab_size, model.hidden_size)
    return same_sizes and all(layer < model.num_hidden_layers for layer in head.tapped_layers)


def _short_name(name: str) -> str:
    return Path(hub_name(Path(name)) or name).name.lower()


def _named_bases(folder: Path) -> set[str]:
    if is_gguf(folder):
        from fastdeploy_mtp.formats.gguf.settings import names_of_origin

        return set(map(_short_name, names_of_origin(folder)))
    in_card = _card_metadata(folder).get("base_model")
    names = [
        *(in_card if isinstance(in_card, list) else [in_card]),
        read_json(folder / "config.json").get("_name_or_path"),
        read_json(folder / ADAPTER_CONFIG, required=False).get("base_model_name_or_path"),
    ]
    return {_short_name(name) for name in names if isinstance(name, str)}


def _card_metadata(folder: Path) -> dict[str, object]:
    """A model runs without its card, so a broken one is no error."""
    try:
        found = _FRONT_MATTER.match(read_text(folder / MODEL_CARD))
        metadata = found and yaml.safe_load(found[1])
    except (ValueError, yaml.YAMLError):
        return {}
    return metadata if isinstance(metadata, dict) else {}
