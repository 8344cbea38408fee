"""Image encoders. Each family's file says how images are resized, and builds its encoder."""

from pathlib import Path
from typing import Any

import msgspec

from fastdeploy_mtp.config import refuse_unknown
from fastdeploy_mtp.models.families import naming_faults_of
from fastdeploy_mtp.models.vision.gemma3 import Gemma3Vision
from fastdeploy_mtp.models.vision.gemma4 import Gemma4UnifiedVision, Gemma4Vision
from fastdeploy_mtp.models.vision.qwen3_vl import Qwen3VlVision, Qwen35Vision
from fastdeploy_mtp.models.vision.smolvlm import SmolVlmVision
from fastdeploy_mtp.models.vision.spec import VisionSpec

# By the model_type at the top of config.json
VISION_FAMILIES: dict[str, type[VisionSpec]] = {
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "gemma4_unified": Gemma4UnifiedVision,
    **dict.fromkeys(["idefics3", "smolvlm"], SmolVlmVision),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], Qwen35Vision),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], Qwen3VlVision),
}


def parse_vision(
    folder: Path, config: dict[str, Any], processor: dict[str, Any], overrides: dict[str, Any]
) -> VisionSpec:
    """`processor` has the image processor's settings, and `overrides` the user's."""
    family = VISION_FAMILIES[config["model_type"]]
    [field] = (each for each in msgspec.structs.fields(family) if each.name == "processor")
    refuse_unknown("mm_processor_kwargs key", overrides, list(field.type.__struct_fields__))
    merged = family.overridden(processor, overrides)
    given = {key: value for key, value in merged.items() if value is not None}
    with naming_faults_of(f"the image settings of {folder}"):
        return msgspec.convert(config | {"processor": given}, family)
