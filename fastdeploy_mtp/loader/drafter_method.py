"""Tells what kind of drafter a folder holds."""

from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.model_folder import published_drafter, read_settings
from fastdeploy_mtp.formats.trained_head import is_trained_head
from fastdeploy_mtp.loader.assistants import is_assistant
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families import read_model_config

_HOLDS = {
    "mtp": "an MTP head",
    "eagle3": "an EAGLE-3 head",
    "dflash": "a DFlash drafter",
    "draft_model": "a whole model",
}


def drafter_method(folder: Path, target: ModelConfig, asked: str) -> str:
    """The method that drafts with it, which must be the one asked for unless that is auto."""
    found = _method_of(folder, target, asked)
    if found not in _HOLDS:
        raise InputError(
            f"{folder} holds a drafter of type {found!r:.80}, which is not supported. Only "
            "EAGLE-3, DFlash, MTP heads and whole models are"
        )
    if asked not in ("auto", found):
        raise InputError(
            f'{folder} holds {_HOLDS[found]}, so the method must be "{found}" and not "{asked}"'
        )
    return found


def _method_of(folder: Path, target: ModelConfig, asked: str) -> str:
    settings = read_settings(folder, "config.json", required=False)
    if kind := published_drafter(settings):
        return kind
    if folder.is_dir() and (is_trained_head(folder) or is_assistant(folder)):
        return "mtp"
    if asked == "draft_model" or (asked == "mtp" and target.mtp):
        return asked
    # A fine-tune may have lost its MTP layer, and borrow that of the original.
    if "model_type" not in settings:
        return "mtp"
    own = read_model_config(folder)
    names = own.mtp and own.mtp.layer_name, own.hidden_size
    is_alike = target.mtp and names == (target.mtp.layer_name, target.hidden_size)
    return "mtp" if is_alike else "draft_model"
