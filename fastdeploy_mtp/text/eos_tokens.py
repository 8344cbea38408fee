"""The tokens that end an answer: those that vLLM stops at, and those that llama.cpp does."""

from collections.abc import Iterator
from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.model_folder import read_settings, settings_path
from fastdeploy_mtp.formats.tokenizer.settings import named_tokens, read_tokenizer_settings
from fastdeploy_mtp.text.tokenizer import Tokenizer

# Fine-tunes and conversions often list only the base model's EOS, so these count by their text.
_TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|calls|>", "<|flush|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "[EOT]", "[e~["),
    *("<end_of_utterance>", "<|endoftext|>", "<|end_of_text|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# These may be ordinary text, as </s> is an HTML tag to Gemma.
_ENDS_IF_SPECIAL = ("</s>", "<eos>", "[EOS]", "<EOT>")
# Beside either of these, as in gpt-oss, <|end|> closes only one message of the answer.
_ENDS_AFTER_MESSAGES = ("<|return|>", "<|flush|>")


def read_eos_token_ids(folder: Path, vocab_size: int, tokenizer: Tokenizer) -> frozenset[int]:
    """A tokenizer may have tokens that the model lacks, and those are left out."""
    of_tokenizer = map(tokenizer.token_id, _of_tokenizer(tokenizer))
    usable = (each for each in of_tokenizer if each is not None and each < vocab_size)
    found = {*_of_configs(folder, vocab_size), *usable}
    if any(text in tokenizer.added_ids for text in _ENDS_AFTER_MESSAGES):
        found -= {tokenizer.token_id("<|end|>")}
    return frozenset(found)


def _of_configs(folder: Path, vocab_size: int) -> Iterator[int]:
    for name in ("generation_config.json", "config.json"):
        path, settings = settings_path(folder, name), read_settings(folder, name, required=False)
        listed = settings.get("eos_token_id")
        if listed is None and isinstance(nested := settings.get("text_config"), dict):
            listed = nested.get("eos_token_id")
        for token_id in listed if isinstance(listed, list) else [listed] * (listed is not None):
            if type(token_id) is not int or not 0 <= token_id < vocab_size:
                raise InputError(f"{path}: eos_token_id {token_id!r} is not in the vocabulary")
            yield token_id


def _of_tokenizer(tokenizer: Tokenizer) -> set[str]:
    ends = {text for text in _TURN_ENDS if text in tokenizer.added_ids}
    ends |= {text for text in _ENDS_IF_SPECIAL if text in tokenizer.special_ids}
    named = named_tokens(read_tokenizer_settings(tokenizer.folder))
    return ends | {named[name] for name in ("eos_token", "eot_token") if name in named}
