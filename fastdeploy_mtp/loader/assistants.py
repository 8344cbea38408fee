"""Opens Gemma 4's assistant, and checks that it was made for a model of the target's shape."""

import dataclasses
from pathlib import Path

import msgspec

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families import ASSISTANT_TYPES, naming_faults_of, text_settings
from fastdeploy_mtp.models.families.gemma import Gemma4
from fastdeploy_mtp.models.head_source import HeadSource
from fastdeploy_mtp.models.layers.attention import AttentionSpec
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.names import layer_prefix


def is_assistant(folder: Path) -> bool:
    return read_json(folder / "config.json", required=False).get("model_type") in ASSISTANT_TYPES


def open_assistant(folder: Path, target: ModelConfig) -> HeadSource:
    settings = read_json(path := folder / "config.json")
    with naming_faults_of(path):
        # Its layers are described as if they had caches, and then pointed at the target's.
        unshared = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        config = msgspec.convert(text_settings(settings) | unshared, Gemma4).describe()
        own = config.vocab_size, settings["backbone_hidden_size"]
    if own != (models := (target.vocab_size, target.hidden_size)):
        raise InputError(
            f"the assistant in {folder} is for a model with vocabulary and hidden size {own}; this "
            f"model has {models}"
        )
    layers = tuple(_reading_from(target, layer, folder) for layer in config.layers)
    # Its clusters only save time over the LM head, and cost a little accuracy.
    checkpoint = Checkpoint.open(folder).select(lambda name: "masked_embedding." not in name)
    return HeadSource(dataclasses.replace(config, layers=layers), checkpoint, aux_layers=())


def _reading_from(target: ModelConfig, layer: LayerSpec, folder: Path) -> LayerSpec:
    """The layer reads the last of the target's caches that is of its own kind."""
    assert isinstance(layer.mixer, AttentionSpec)
    wanted = layer.mixer.kv_read
    for index, each in reversed(list(enumerate(target.layers))):
        cache = each.mixer.kv_cache
        is_alike = cache and bool(cache.window) == bool(wanted.window)
        if cache and is_alike and cache == dataclasses.replace(wanted, window=cache.window):
            mixer = dataclasses.replace(layer.mixer, kv_source=layer_prefix(index))
            return dataclasses.replace(layer, mixer=mixer)
    raise InputError(f"the assistant in {folder} reads a KV cache of a shape that this model lacks")
