"""Gives a model's tokenizer in the form of tokenizer.json, converting the older forms."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.files import (
    SENTENCEPIECE_FILES,
    TOKENIZER_FILES,
    read_text,
)

# In a process of its own, since PaddleNLP brings in Paddle and patches much else.
_CONVERT_WITH_PADDLENLP = """
import sys
from paddlenlp.transformers import AutoTokenizer
from paddlenlp.transformers.convert_slow_tokenizer import convert_slow_tokenizer
convert_slow_tokenizer(AutoTokenizer.from_pretrained(sys.argv[1])).save(sys.argv[2])
"""


def find_tokenizer(folder: Path) -> Path:
    for name in TOKENIZER_FILES:
        if (folder / name).exists():
            return folder / name
    raise InputError(f"{folder} has no tokenizer: none of {', '.join(TOKENIZER_FILES)}")


def read_tokenizer(folder: Path) -> str:
    path = find_tokenizer(folder)
    if path.name == "tokenizer.json":
        return read_text(path)
    package = "sentencepiece" if path.name in SENTENCEPIECE_FILES else "paddlenlp"
    if not importlib.util.find_spec(package):
        raise InputError(
            f"{folder} has no tokenizer.json, and reading {path.name} takes an extra: "
            "pip install 'fastdeploy-mtp[paddlenlp]'"
        )
    if package == "sentencepiece":
        from fastdeploy_mtp.models.sentencepiece_model import convert_sentencepiece

        return convert_sentencepiece(path).to_str()
    with tempfile.NamedTemporaryFile(suffix=".json") as converted:
        command = [sys.executable, "-c", _CONVERT_WITH_PADDLENLP, str(folder), converted.name]
        run = subprocess.run(command, capture_output=True, text=True, input="", cwd="/")
        if run.returncode:
            reason = run.stderr.strip().rpartition("\n")[2]
            raise InputError(f"PaddleNLP could not convert the tokenizer in {folder}: {reason}")
        return read_text(Path(converted.name))
