"""Reads config.json through the family that it names."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.model_folder import published_drafter, read_config, settings_path
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families.family import Family

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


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
    path = settings_path(folder, "config.json")
    settings = read_config(folder)
    with naming_faults_of(path):
        family = _choose_family(settings)
        return msgspec.convert(text_settings(settings), family).describe()


@contextlib.contextmanager
def naming_faults_of(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: {error}".replace("$.", "")) from None
    except KeyError as error:
        raise InputError(f"{path} lacks {error}") from None


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the language model. A null means the default, except that it means no window."""
    if text := settings.get("text_config"):
        text = {"quantization_config": settings.get("quantization_config")} | text
        # Either may say so. A stored LM head that differs from the embedding is used regardless.
        if text.get("tie_word_embeddings") is not True and "tie_word_embeddings" in settings:
            text["tie_word_embeddings"] = settings["tie_word_embeddings"]
    pairs = (text or settings).items()
    return {key: value for key, value in pairs if value is not None or key == "sliding_window"}


def _choose_family(settings: dict[str, Any]) -> type[Family]:
    model_type, named = settings.get("model_type"), settings.get("architectures")
    if "base_fingerprint" in settings or model_type in ASSISTANT_TYPES:
        raise ValueError('this is an MTP head; name it as "model" in speculative_config')
    if kind := published_drafter(settings):
        raise ValueError(f'this is a drafter ({kind}); name it as "model" in speculative_config')
    if model_type is None:
        raise KeyError("model_type")
    text_type = (settings.get("text_config") or {}).get("model_type")
    known: dict[str, None] = {}
    for own_type, family in known_families().items():
        multimodal: Mapping[str, str] = vars(family).get("MULTIMODAL", {})
        is_held = model_type in multimodal and text_type in (own_type, model_type, None)
        architectures = [*family.ARCHITECTURES, *multimodal.values()]
        if (is_held or model_type == own_type) and (not named or set(named) & set(architectures)):
            return family
        known |= dict.fromkeys([architectures[0], *multimodal.values()])
    raise ValueError(
        f"{named[0] if named else model_type} (model_type {text_type or model_type!r}) is not "
        f"supported, only {', '.join(sorted(known))}"
    )
