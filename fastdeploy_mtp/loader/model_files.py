"""Finds and checks the files that an engine's options name, before any weights are loaded."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.dummy import DummyCheckpoint
from fastdeploy_mtp.formats.lora_adapter import LoraAdapter
from fastdeploy_mtp.formats.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PROBE_FILE,
    PROCESSOR_FILES,
    shards_holding_only,
)
from fastdeploy_mtp.formats.trained_head import is_trained_head
from fastdeploy_mtp.loader.assistants import is_assistant, open_assistant
from fastdeploy_mtp.loader.bundled_heads import (
    find_head_of_base,
    find_head_of_original,
    find_head_of_same_shape,
    means_bundled,
)
from fastdeploy_mtp.loader.drafter_method import drafter_method
from fastdeploy_mtp.loader.hub import hub_name, locate
from fastdeploy_mtp.loader.image_encoders import find_vision, open_encoder, wants_images
from fastdeploy_mtp.loader.lora_merge import merge_adapter, merge_into_encoder
from fastdeploy_mtp.loader.model_source import find_model
from fastdeploy_mtp.loader.mtp_heads import (
    find_bundled_head,
    find_native_head,
    native_head,
    open_native_head,
    open_trained_head,
    take_mtp_tensors,
)
from fastdeploy_mtp.loader.paddle_layout import language_model_of
from fastdeploy_mtp.loader.published_drafters import open_published_drafter
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.models.head_source import HeadSource
from fastdeploy_mtp.models.probe import Probe, read_probes

_PROBE_ADVICE = (
    "Fit one with `fastdeploy-mtp train-mtp --probe-only` and this split's --pipeline flags"
)


def with_local_folders(config: EngineConfig) -> EngineConfig:
    """Downloads the model and its head, and names them by their folders."""
    speculative = config.speculative_config
    if speculative.model and not means_bundled(speculative.model):
        drafter = locate(speculative.model, download_dir=config.download_dir)
        speculative = dataclasses.replace(speculative, model=str(drafter))
    source = find_model(config)
    base = str(source.base) if source.base != source.folder else None
    return dataclasses.replace(
        config,
        model=str(source.folder),
        base_model=base,
        tokenizer=str(source.tokenizer) if source.tokenizer else None,
        speculative_config=speculative,
    )


def _name_of(folder: Path) -> str:
    return hub_name(folder) or folder.resolve().name


class ModelFiles:
    def __init__(self, config: EngineConfig) -> None:
        self.source = source = find_model(config)
        self.folder = folder = source.base
        self.name = _name_of(source.folder)  # what a stored file calls the model
        self.config = self._base_config = read_model_config(folder)
        self._speculative = speculative = config.speculative_config
        self._is_dummy = config.has_dummy_weights
        stored = (
            DummyCheckpoint(folder, {})
            if self._is_dummy
            else Checkpoint.open(folder, self._unused_shards())
        )
        self.checkpoint = language_model_of(stored, self.config)
        vision = find_vision(source, config)
        self.encoder = open_encoder(stored, vision, self.config) if vision else None
        self.image_warnings = []
        if wants_images(source, config) and not self.encoder:
            missing = "the image encoder's weights" if vision else PROCESSOR_FILES[-1]
            self.image_warnings.append(f"{folder} lacks {missing}, so only text is served.")
        self._mtp_tensors = take_mtp_tensors(self.checkpoint, self.config)
        self._base = self.checkpoint
        if source.adapter:
            self._merge(source.adapter)
        self._probe_warnings: list[str] = []
        self._is_head_of_base = self._is_head_of_original = False
        self.head: HeadSource | None = None
        self.draft_model: Path | None = None
        if speculative.model and not means_bundled(speculative.model):
            self._open_drafter(locate(speculative.model, download_dir=config.download_dir))
        elif speculative.uses_head:
            self.head = self._find_head(speculative)
        elif speculative.model:
            raise InputError(f'the bundled heads are not for method "{speculative.method}"')
        if self.head:
            speculative.refuse_draft_model_keys()

    @functools.cached_property
    def fingerprint(self) -> str:
        adapter = self.source.adapter
        return adapter.fingerprint(self._base_fingerprint) if adapter else self._base_fingerprint

    @functools.cached_property
    def _base_fingerprint(self) -> str:
        return self._base.fingerprint()

    def describe_adapter(self) -> str:
        """Words to go before a description of the weights."""
        return f"LoRA adapter merged into {_name_of(self.folder)}, " * bool(self.source.adapter)

    def describe_head(self) -> str:
        if self._speculative.model and not means_bundled(self._speculative.model):
            return f"the head in {self._speculative.model}"
        return "the bundled head" if self.head and self.head.trained else "the model's own layer"

    def probes(self, layers: Sequence[int]) -> dict[int, Probe]:
        """For those of the layers that have one: the named probes, or else the head's."""
        speculative = self._speculative
        if not layers or not speculative.may_prune:
            return {}
        beside = self.head.checkpoint.folder if self.head else self.folder
        own = self.source.folder_with([PROBE_FILE])
        if self._is_head_of_base and (own / PROBE_FILE).exists():
            beside = own  # That one was fitted for these weights.
        path = Path(speculative.probe) if speculative.probe else beside
        path = path / PROBE_FILE if path.is_dir() else path
        if not path.exists() and not speculative.probe:
            if speculative.asks_for_pruning:
                raise InputError(f"pruning needs a probe, and {beside} holds none. {_PROBE_ADVICE}")
            return {}
        config, probes = read_probes(path)
        if config.hidden_size != self.config.hidden_size:
            raise InputError(f"{path} is for {config.base_model}, which has another hidden size")
        if config.base_fingerprint != self.fingerprint:
            self._probe_warnings.append(
                f"{path} was fitted for other weights ({config.base_model}). Output is unchanged, "
                "but may be slower."
            )
        if speculative.asks_for_pruning and probes.keys().isdisjoint(layers):
            ends, wanted = ([layer + 1 for layer in each] for each in (probes, layers))
            raise InputError(
                f"{path} is for stages that end after {ends} layers, not {wanted}. {_PROBE_ADVICE}"
            )
        return {layer: probes[layer] for layer in layers if layer in probes}

    def head_warnings(self) -> Iterator[str]:
        yield from self._probe_warnings
        if not self.source.adapter and (self.folder / ADAPTER_CONFIG).exists():
            yield f"{self.folder} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS} to merge."
        head, config = self.head, self.config
        trained = head and head.trained
        is_copy = self._is_head_of_original
        if trained and not is_copy and trained.config.base_fingerprint != self.fingerprint:
            yield (
                f"The head in {trained.checkpoint.folder} was trained for other weights "
                f"({trained.config.base_model}). Output is unchanged, but may be slower."
            )
        lacks_head = self._speculative.uses_head and not (head or self.draft_model)
        if lacks_head and config.mtp and config.declared_mtp_layers:
            yield (
                "config.json declares an MTP layer, but the weights lack it, as after saving with "
                'transformers. To use the original model\'s, name that as "model" in '
                "speculative_config."
            )

    def _merge(self, adapter: LoraAdapter) -> None:
        whole = dataclasses.replace(self._base, tensors=self._base.tensors | self._mtp_tensors)
        config, may_leave_text = self.source.read_config(), False
        if encoder := self.encoder:
            merged = merge_into_encoder(adapter, encoder.checkpoint, encoder.spec.TENSORS, config)
            self.encoder = encoder._replace(checkpoint=merged)
            may_leave_text = merged.tensors != encoder.checkpoint.tensors
        self.checkpoint, self.config = merge_adapter(adapter, whole, config, may_leave_text)
        self._mtp_tensors = take_mtp_tensors(self.checkpoint, self.config)
        adapter.check_values()

    @property
    def _config_for_bundled(self) -> ModelConfig:
        """The base's head serves a vocabulary that has grown, but never drafts the new tokens."""
        has_grown = self.config.vocab_size > self._base_config.vocab_size
        return self._base_config if has_grown else self.config

    def _unused_shards(self) -> set[Path]:
        """Those that hold only the model's MTP layer, unless that will draft."""
        if not self.config.mtp:
            return set()
        prefixes = self.config.mtp.prefixes
        prefixes += tuple(each.replace("model.", "ernie.", 1) for each in prefixes)
        shards = shards_holding_only(self.folder, lambda name: name.startswith(prefixes))
        if not self._speculative.uses_head or self._speculative.model:
            return shards
        if missing := [path for path in sorted(shards) if not path.exists()]:
            raise InputError(
                f"{missing[0]} is missing. It holds only the MTP layer, which --speculative-config "
                """'{"method": "suffix"}' does without"""
            )
        return set()

    def _find_bundled_head(self) -> Path | None:
        if self.config.vocab_size < self._base_config.vocab_size:
            return None
        if own := find_bundled_head(self.config, lambda: self._base_fingerprint):
            self._is_head_of_base = bool(self.source.adapter)
            return own
        if of_original := find_head_of_original(self._base, self._config_for_bundled):
            self._is_head_of_original = True
            return of_original
        of_base = find_head_of_base(self.folder, self._config_for_bundled)
        self._is_head_of_base = bool(of_base)
        return of_base

    def _open_drafter(self, folder: Path) -> None:
        method = drafter_method(folder, self.config, self._speculative.method)
        if method == "draft_model":
            self.draft_model = folder
        elif method != "mtp":
            self.head = open_published_drafter(folder, method, self.config)
        elif is_assistant(folder):
            self.head = open_assistant(folder, self.config)
        elif self.config.mtp and not is_trained_head(folder):
            self.head = open_native_head(folder, self.checkpoint, self.config)
        else:
            self.head = open_trained_head(folder, self.config)

    def _find_head(self, speculative: SpeculativeConfig) -> HeadSource | None:
        """The model's own, or else a bundled one."""
        if means_bundled(speculative.model):
            folder = self._find_bundled_head() or find_head_of_same_shape(self._config_for_bundled)
            return open_trained_head(folder, self._config_for_bundled)
        if self._is_dummy:
            if self.config.mtp and self.config.declared_mtp_layers:
                return native_head(DummyCheckpoint(self.folder, {}), self.config)
        elif native := find_native_head(self.checkpoint, self._mtp_tensors, self.config):
            return native
        elif bundled := self._find_bundled_head():
            return open_trained_head(bundled, self._config_for_bundled)
        if speculative.method == "mtp":
            raise InputError(
                "these weights hold no MTP layer, and no head is bundled for them. Make one with "
                '`fastdeploy-mtp train-mtp --model MODEL --output DIR`, and name DIR as "model" in '
                "speculative_config"
            )
        return None
