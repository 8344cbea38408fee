"""Finds and checks the files that an engine's options name, before any weights are loaded."""

from dataclasses import dataclass
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.checkpoint import Checkpoint
from fastdeploy_mtp.models.config import ModelConfig, read_model_config
from fastdeploy_mtp.models.files import hub_name, locate
from fastdeploy_mtp.models.head_files import HeadFiles, find_bundled_head, open_head


@dataclass(frozen=True)
class ModelFiles:
    name: str  # what a stored file calls the model: its hub name, or its folder's
    folder: Path
    config: ModelConfig
    checkpoint: Checkpoint
    fingerprint: str
    head: HeadFiles | None


def open_model(config: EngineConfig) -> ModelFiles:
    folder = locate(config.model)
    model_config = read_model_config(folder)
    checkpoint = Checkpoint(folder)
    fingerprint = checkpoint.fingerprint()
    head_folder = _find_head(config.speculative_config, fingerprint)
    head = open_head(head_folder, model_config) if head_folder else None
    name = hub_name(folder) or folder.resolve().name
    return ModelFiles(name, folder, model_config, checkpoint, fingerprint, head)


def _find_head(speculative: SpeculativeConfig, fingerprint: str) -> Path | None:
    if not speculative.uses_head:
        return None
    folder = locate(speculative.model) if speculative.model else find_bundled_head(fingerprint)
    if folder is None and speculative.method == "mtp":
        raise InputError(
            "no MTP head is bundled for these weights. Make one with `fastdeploy-mtp train-mtp "
            '--model MODEL --output DIR`, and name DIR as "model" in speculative_config'
        )
    return folder
