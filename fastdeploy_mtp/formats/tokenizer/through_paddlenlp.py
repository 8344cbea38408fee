"""Has PaddleNLP convert a vocabulary with merges: its classes know how each model splits words."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.formats.tokenizer.settings import add_listed_tokens, read_tokenizer_settings

# In a process of its own, since PaddleNLP brings in Paddle and patches much else.
_CONVERT = """
import sys
from paddlenlp import transformers
from paddlenlp.transformers.convert_slow_tokenizer import convert_slow_tokenizer
name, folder, output = sys.argv[1:]
convert_slow_tokenizer(getattr(transformers, name).from_pretrained(folder)).save(output)
"""


def convert_with_paddlenlp(folder: Path) -> Tokenizer:
    name = str(read_tokenizer_settings(folder).get("tokenizer_class") or "AutoTokenizer")
    name = name.removesuffix("Fast").replace("GPT2", "GPT")
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", _CONVERT, name, str(folder.absolute()), "converted.json"]
        run = subprocess.run(command, capture_output=True, text=True, input="", cwd=scratch)
        if run.returncode:
            reason = run.stderr.strip().rpartition("\n")[2]
            raise InputError(f"PaddleNLP could not convert the tokenizer in {folder}: {reason}")
        converted = read_json(Path(scratch, "converted.json"))
    # The conversion leaves these out.
    added = add_listed_tokens(folder, converted["model"]["vocab"])
    tokenizer = Tokenizer.from_str(json.dumps(converted))
    tokenizer.add_tokens([AddedToken(t, normalized=False, special=added[t]) for t in added])
    return tokenizer
