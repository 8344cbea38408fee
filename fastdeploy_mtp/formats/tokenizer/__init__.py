"""Gives a model's tokenizer in the form of tokenizer.json, converting the older forms."""

import importlib.util
import re
from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.files import is_gguf
from fastdeploy_mtp.formats.model_folder import SENTENCEPIECE_FILES, TOKENIZER_FILES
from fastdeploy_mtp.formats.text_files import read_text
from fastdeploy_mtp.formats.tokenizer.through_paddlenlp import convert_with_paddlenlp

# In the vocabulary, "version" is followed by a number. This spares parsing a large file.
_VERSION = re.compile(r'"version"\s*:\s*"([0-9.]+)"')


def find_tokenizer(folder: Path) -> Path:
    if is_gguf(folder):
        return folder
    for name in TOKENIZER_FILES:
        if (folder / name).exists():
            return folder / name
    raise InputError(f"{folder} has no tokenizer: none of {', '.join(TOKENIZER_FILES)}")


def read_tokenizer(folder: Path) -> str:
    path = find_tokenizer(folder)
    if path.name == "tokenizer.json":
        return _read_tokenizer_json(path)
    if is_gguf(folder):
        from fastdeploy_mtp.formats.gguf.vocabulary import convert_gguf

        return convert_gguf(path)
    if path.name in SENTENCEPIECE_FILES:
        _require("sentencepiece", path)
        from fastdeploy_mtp.formats.tokenizer.sentencepiece_model import convert_sentencepiece

        return convert_sentencepiece(path).to_str()
    if not (folder / "merges.txt").exists():
        raise InputError(f"{folder} has {path.name}, but neither merges.txt nor tokenizer.json")
    _require("paddlenlp", path)
    return convert_with_paddlenlp(folder).to_str()


def _read_tokenizer_json(path: Path) -> str:
    text = read_text(path)
    if (found := _VERSION.search(text)) and found[1] != "1.0":
        raise InputError(
            f"{path} has format version {found[1]}, which tokenizers 1.0 and later save. Only "
            "version 1.0 is read: use the tokenizer.json that the model was published with"
        )
    return text


def _require(package: str, path: Path) -> None:
    if not importlib.util.find_spec(package):
        raise InputError(
            f"{path.parent} has no tokenizer.json, and reading {path.name} takes {package}. In "
            "fastdeploy-mtp's source folder, run: pip install '.[paddlenlp]'"
        )
