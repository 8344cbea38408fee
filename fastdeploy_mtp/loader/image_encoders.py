"""Decides whether an engine takes images, and finds its encoder's settings and tensors."""

import dataclasses
from typing import Any, NamedTuple

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.model_folder import PROCESSOR_FILES, read_config
from fastdeploy_mtp.formats.packed_tensors import join_integers
from fastdeploy_mtp.formats.tensor_layout import encoder_of
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.loader.model_source import ModelSource
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.vision import VISION_FAMILIES, parse_vision
from fastdeploy_mtp.models.vision.spec import VisionSpec

TEXT_ONLY_ADVICE = """--limit-mm-per-prompt '{"image": 0}' serves text alone"""


class EncoderSource(NamedTuple):
    spec: VisionSpec
    checkpoint: Checkpoint


def wants_images(source: ModelSource, config: EngineConfig) -> bool:
    """Whether the model is one that takes them, and the options allow any."""
    settings = read_config(source.base)
    is_known = settings.get("model_type") in VISION_FAMILIES and settings.get("vision_config")
    return bool(is_known and config.max_images)


def find_vision(source: ModelSource, config: EngineConfig) -> VisionSpec | None:
    """By the settings alone. The weights may still lack the encoder."""
    if not wants_images(source, config) or not (processor := _processor_settings(source)):
        if config.mm_processor_kwargs:
            raise InputError("mm_processor_kwargs is given, but this engine takes no images")
        return None
    settings, overrides = read_config(source.base), config.mm_processor_kwargs or {}
    try:
        spec = parse_vision(source.base, settings, processor, overrides)
    except InputError as error:
        if overrides:
            raise InputError(f"with this mm_processor_kwargs, {error}") from None
        raise InputError(f"{str(error).rstrip('.')}. {TEXT_ONLY_ADVICE}") from None
    if spec.image_token_id >= source.read_config().vocab_size:
        raise InputError(f"the image token is outside the model's vocabulary. {TEXT_ONLY_ADVICE}")
    step_tokens = config.device_options().max_num_batched_tokens
    if spec.is_bidirectional and spec.max_tokens > step_tokens:
        raise InputError(
            f"an image's {spec.max_tokens} tokens see each other, so they must fit one step. Raise "
            f"max_num_batched_tokens to that from {step_tokens}. Otherwise, "
            f"{TEXT_ONLY_ADVICE}"
        )
    return spec


def open_encoder(stored: Checkpoint, spec: VisionSpec, model: ModelConfig) -> EncoderSource | None:
    """`stored` has all of the folder's tensors, under their stored names."""
    tensors = join_integers(encoder_of(stored.tensors, spec.TENSORS), model.quantization)
    own = stored.select(lambda _: False)
    own = dataclasses.replace(own, tensors=tensors, fp8_block=model.quantization.fp8_block)
    return EncoderSource(spec, own) if tensors else None


def _processor_settings(source: ModelSource) -> dict[str, Any]:
    """Newer folders have them inside those of the whole processor."""
    folder = source.folder_with(PROCESSOR_FILES)
    whole, own = (read_json(folder / name, required=False) for name in PROCESSOR_FILES)
    nested = whole.get("image_processor")
    return nested if isinstance(nested, dict) else own
