"""Texts of a given length, made by joining the longest prompts of a file."""

from pathlib import Path

from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.text.tokenizer import Tokenizer


def long_texts(tokenizer: Tokenizer, path: Path, count: int, length: int) -> list[list[int]]:
    texts = sorted((chat[-1]["content"] for chat in read_prompts(path)), key=len, reverse=True)
    token_ids = tokenizer.encode("\n\n".join(texts))
    if len(token_ids) < count * length:
        raise InputError(f"{path} has {len(token_ids)} tokens, but {count * length} are needed")
    return [token_ids[index * length : (index + 1) * length] for index in range(count)]
