"""A model's own sampling defaults and end-of-sequence tokens."""

from dataclasses import dataclass
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig, refuse_unknown
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.model_folder import read_settings, settings_path
from fastdeploy_mtp.sampling_params import SamplingParams
from fastdeploy_mtp.text.eos_tokens import read_eos_token_ids
from fastdeploy_mtp.text.tokenizer import Tokenizer

_KEYS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens"]


@dataclass(frozen=True)
class GenerationConfig:
    defaults: SamplingParams
    eos_token_ids: frozenset[int]


def read_generation_config(
    folder: Path, vocab_size: int, tokenizer: Tokenizer, config: EngineConfig | None = None
) -> GenerationConfig:
    path = str(settings_path(folder, "generation_config.json"))
    settings = read_settings(folder, "generation_config.json", required=False)
    if config and config.generation_config == "vllm":
        settings = {}
    if config and (overrides := config.override_generation_config):
        refuse_unknown("override_generation_config key", overrides, _KEYS)
        settings = (
            settings | overrides | ({"do_sample": True} if "temperature" in overrides else {})
        )
        path = f"override_generation_config, or {path}"
    try:
        defaults = SamplingParams(
            temperature=0.0 if settings.get("do_sample") is False else settings.get("temperature"),
            top_p=settings.get("top_p"),
            top_k=settings.get("top_k"),
            min_p=settings.get("min_p"),
            repetition_penalty=settings.get("repetition_penalty"),
            max_tokens=settings.get("max_new_tokens"),
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return GenerationConfig(defaults, read_eos_token_ids(folder, vocab_size, tokenizer))
