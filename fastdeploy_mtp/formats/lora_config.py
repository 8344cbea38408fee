"""Reads PEFT's adapter_config.json, and refuses what cannot be merged into the weights."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fastdeploy_mtp.config import Count
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_json

MERGE_ADVICE = "Merge it with PEFT's merge_and_unload(), and serve the saved model"
_Rank = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
_Alpha = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]
_TokenIds = list[Count]

# These steer only training, or choose modules, which the saved tensors show.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "megatron_core"),
    *("eva_config", "qalora_group_size"),
    "fan_in_fan_out",  # PEFT switches it off for all but GPT-2's Conv1D, which no family has.
}
# The others, such as PiSSA, OLoRA and LoftQ, train against a base that they have changed.
_HARMLESS_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_REASONS = {
    "alora_invocation_tokens": "An activated LoRA applies only after those tokens, so no merged "
    "weights can stand for it",
    "layer_replication": f"It adds layers to the model. {MERGE_ADVICE}",
    "target_parameters": f"That is LoRA on stacked experts or bare parameters. {MERGE_ADVICE}",
}


class LoraConfig(msgspec.Struct, frozen=True):
    base_model_name_or_path: str = ""
    revision: str = ""
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    target_modules: str | list[str] = "all-linear"
    modules_to_save: list[str] = []
    trainable_token_indices: _TokenIds | dict[str, _TokenIds] = []
    ensure_weight_tying: bool = False

    def __post_init__(self) -> None:
        targets = [self.target_modules] if isinstance(self.target_modules, str) else []
        for pattern in (*targets, *map(_of_suffix, self.rank_pattern | self.alpha_pattern)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        if self.use_dora and self.lora_bias:
            raise ValueError("use_dora and lora_bias exclude each other")

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        if isinstance(targets := self.target_modules, str):
            return targets.lower() == "all-linear" or bool(re.fullmatch(targets, module))
        return any(f".{module}".endswith(f".{each}") for each in targets)

    def saves(self, name: str) -> bool:
        """Whether the tensor is in one of `modules_to_save`."""
        return any(f"{each}." in name for each in self.modules_to_save)

    def token_ids(self, module: str) -> list[int]:
        if isinstance(given := self.trainable_token_indices, list):
            return given
        return next((ids for suffix, ids in given.items() if module.endswith(suffix)), [])


def _of_suffix(pattern: str) -> str:
    return rf"(.*\.)?({pattern})$"


def _first_match(values: Mapping[str, float], module: str, default: float) -> float:
    return next((values[key] for key in values if re.match(_of_suffix(key), module)), default)


def read_lora_config(path: Path) -> LoraConfig:
    settings = {key: value for key, value in read_json(path).items() if value is not None}
    for problem in _refusals(dict(settings)):
        raise InputError(f"{path}: {problem}")
    try:
        return msgspec.convert(settings, LoraConfig)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}".replace("$.", "")) from None


def _refusals(settings: dict[str, Any]) -> Iterator[str]:
    if (kind := settings.pop("peft_type", None)) != "LORA":
        yield f"peft_type {kind!r} is not supported, only LoRA"
    if (task := settings.pop("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
        yield f"task_type {task!r} is not supported, only CAUSAL_LM"
    if (start := settings.pop("init_lora_weights", True)) not in _HARMLESS_INITIALISATIONS:
        yield (
            f"init_lora_weights {start!r} is not supported, as the adapter may be for base weights "
            f"that were changed before training. {MERGE_ADVICE}"
        )
    for key, value in settings.items():
        if value and key not in _WITHOUT_EFFECT and key not in LoraConfig.__struct_fields__:
            yield f"{key!r} is set, which is not supported. {_REASONS.get(key, MERGE_ADVICE)}"
