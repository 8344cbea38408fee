"""A model's own sampling defaults and end-of-sequence tokens."""

from dataclasses import dataclass
from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.sampling_params import SamplingParams


@dataclass(frozen=True)
class GenerationConfig:
    defaults: SamplingParams
    eos_token_ids: frozenset[int]


def read_generation_config(
    folder: Path, vocab_size: int, tokenizer_eos: int | None
) -> GenerationConfig:
    """The tokenizer's EOS counts only if neither config file names one."""
    path = folder / "generation_config.json"
    settings = read_json(path, required=False)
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

    eos_token_ids: set[int] = set()
    for source in (path, folder / "config.json"):
        listed = read_json(source, required=False).get("eos_token_id")
        for token_id in listed if isinstance(listed, list) else [listed] * (listed is not None):
            if type(token_id) is not int or not 0 <= token_id < vocab_size:
                raise InputError(f"{source}: eos_token_id {token_id!r} is not in the vocabulary")
            eos_token_ids.add(token_id)
    if not eos_token_ids and tokenizer_eos is not None and tokenizer_eos < vocab_size:
        eos_token_ids.add(tokenizer_eos)
    return GenerationConfig(defaults, frozenset(eos_token_ids))
