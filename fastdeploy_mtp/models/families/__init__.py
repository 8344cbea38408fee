"""Reads config.json through the family that it names."""

from pathlib import Path
from typing import Any

import msgspec

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families.deepseek_v3 import DeepseekV3
from fastdeploy_mtp.models.families.ernie4_5 import Ernie, ErnieMoe
from fastdeploy_mtp.models.families.family import Family
from fastdeploy_mtp.models.families.glm4_5 import GlmMoe
from fastdeploy_mtp.models.families.llama import Llama
from fastdeploy_mtp.models.families.mimo import Mimo
from fastdeploy_mtp.models.families.qwen import Qwen2, Qwen3, Qwen3Moe

BY_MODEL_TYPE: dict[str, type[Family]] = {
    "deepseek_v3": DeepseekV3,
    "ernie4_5": Ernie,
    "ernie4_5_moe": ErnieMoe,
    "glm4_moe": GlmMoe,
    "llama": Llama,
    "mimo": Mimo,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    settings = {key: value for key, value in read_json(path).items() if value is not None}
    try:
        return msgspec.convert(settings, _choose_family(settings)).describe()
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: {error}".replace("$.", "")) from None
    except KeyError as error:
        raise InputError(f"{path} lacks {error}") from None


def _choose_family(settings: dict[str, Any]) -> type[Family]:
    if "base_fingerprint" in settings:
        raise ValueError('this is an MTP head; name it as "model" in speculative_config')
    model_type, named = settings["model_type"], settings.get("architectures")
    family = BY_MODEL_TYPE.get(model_type)
    if not family or (named and not any(each in named for each in family.ARCHITECTURES)):
        known = ", ".join(each.ARCHITECTURES[0] for each in BY_MODEL_TYPE.values())
        raise ValueError(
            f"{named[0] if named else model_type} (model_type {model_type!r}) is not supported, "
            f"only {known}"
        )
    return family
