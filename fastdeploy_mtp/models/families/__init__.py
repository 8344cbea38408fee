"""Reads config.json through the family that it names."""

import functools
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families.family import Family


@functools.cache
def known_families() -> dict[str, type[Family]]:
    """By MODEL_TYPE. Every module in this folder is searched, so a new family is one new file."""
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    classes = (
        each for module in modules for _, each in inspect.getmembers(module, inspect.isclass)
    )
    families = (each for each in classes if issubclass(each, Family))
    return {each.MODEL_TYPE: each for each in families if "MODEL_TYPE" in vars(each)}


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
    family = known_families().get(model_type)
    if not family or (named and not any(each in named for each in family.ARCHITECTURES)):
        known = ", ".join(each.ARCHITECTURES[0] for each in known_families().values())
        raise ValueError(
            f"{named[0] if named else model_type} (model_type {model_type!r}) is not supported, "
            f"only {known}"
        )
    return family
