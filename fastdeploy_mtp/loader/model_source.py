"""Finds what `model` names: a model's folder, or a LoRA adapter's and that of its base."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.lora_adapter import LoraAdapter
from fastdeploy_mtp.formats.model_folder import (
    ADAPTER_CONFIG,
    TOKENIZER_FILES,
    has_own_weights,
    holds_adapter,
    weight_files,
)
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.loader.before_download import check_before_download, check_gguf_download
from fastdeploy_mtp.loader.hub import hub_name, locate
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families import read_model_config

_BASE_ADVICE = (
    "Name a copy of the base with --base-model; for a bitsandbytes one, its unquantised original"
)


@dataclass(frozen=True)
class ModelSource:
    """Whatever was saved with the adapter wins over the base's."""

    base: Path
    adapter: LoraAdapter | None = None
    tokenizer: Path | None = None  # another folder's, which wins over both

    @property
    def folder(self) -> Path:
        """The one that `model` names."""
        return self.adapter.folder if self.adapter else self.base

    @property
    def has_weights(self) -> bool:
        """Whether the base's need no download."""
        files = [self.base] if self.base.is_file() else weight_files(self.base)
        return bool(files) and all(map(Path.exists, files))

    @property
    def tokenizer_folder(self) -> Path:
        return self.tokenizer or self.folder_with(TOKENIZER_FILES)

    @property
    def generation_folder(self) -> Path:
        return self.folder_with(["generation_config.json"])

    @property
    def template_folder(self) -> Path:
        if self.tokenizer:
            return self.tokenizer
        path = self.folder / "tokenizer_config.json"
        if self.adapter and read_json(path, required=False).get("chat_template"):
            return self.folder
        return self.folder_with(["chat_template.jinja", "chat_template.json"])

    def folder_with(self, names: Iterable[str]) -> Path:
        return self.folder if any((self.folder / name).exists() for name in names) else self.base

    def read_config(self) -> ModelConfig:
        config = read_model_config(self.base)
        size = self.adapter.vocab_size if self.adapter else None
        return dataclasses.replace(config, vocab_size=size) if size else config


def find_model(config: EngineConfig, *, weights: bool = True) -> ModelSource:
    source = _find_weights(config, weights and not config.has_dummy_weights)
    if config.tokenizer is None or config.tokenizer == config.model:
        return source
    folder = locate(
        config.tokenizer, weights=False, may_be_adapter=True, download_dir=config.download_dir
    )
    return dataclasses.replace(source, tokenizer=folder)


def _find_weights(config: EngineConfig, weights: bool) -> ModelSource:
    revision = None if config.revision in ("main", "master") else config.revision
    folder = _locator(config)(weights=weights, may_be_adapter=True, revision=revision)
    if revision and not hub_name(folder):
        raise InputError(
            f"revision {revision!r} is for a Hugging Face name, not the folder {folder}"
        )
    if not holds_adapter(folder):
        if config.base_model:
            raise InputError(f"base_model is for a LoRA adapter, and {config.model} is not one")
        return ModelSource(folder)
    if config.has_dummy_weights:
        raise InputError(f"{config.model} is a LoRA adapter. For dummy weights, name its base")
    adapter = LoraAdapter(folder)
    if has_own_weights(folder) and not config.base_model:
        return ModelSource(folder, adapter)
    try:
        return ModelSource(_find_base(config, adapter, weights), adapter)
    except InputError as error:
        raise InputError(
            f"cannot load the base of the LoRA adapter {config.model}: {error}. {_BASE_ADVICE}"
        ) from None


def _locator(config: EngineConfig) -> Callable[..., Path]:
    check = functools.partial(check_before_download, config)
    check_gguf = functools.partial(check_gguf_download, config)
    return functools.partial(
        locate, config.model, check=check, check_gguf=check_gguf, download_dir=config.download_dir
    )


def _find_base(config: EngineConfig, adapter: LoraAdapter, weights: bool) -> Path:
    named = adapter.config.base_model_name_or_path
    if not (name := config.base_model or named):
        raise InputError(f"{ADAPTER_CONFIG} has no base_model_name_or_path")
    revision = adapter.config.revision if name == named else ""
    if revision not in ("", "main") and not config.base_model and Path(name).is_dir():
        raise InputError(f"it asks for revision {revision!r}, but {name} is a folder")
    folder = _locator(dataclasses.replace(config, model=name))(
        weights=weights, revision=revision or None
    )
    read_model_config(folder)
    if weights and folder.is_dir() and not has_own_weights(folder):
        raise InputError(f"{folder} holds no weights")
    return folder
