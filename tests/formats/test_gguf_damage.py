"""A damaged or inconsistent GGUF file gets one line, before any weight is loaded."""

import random
import tracemalloc

import numpy as np
import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.chat.template import ChatTemplate
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.formats.gguf.reader import read_header
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.text.generation_config import read_generation_config
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests import tiny
from tests.gguf_files import TOKENS, write_gguf
from tests.support import InProcess

EXTREMES = [0, 1, 2, 3, 255, 1 << 20, (1 << 31) - 1, (1 << 32) - 1, 1 << 63, (1 << 64) - 1]


def open_weights(path):
    return ModelFiles(EngineConfig(str(path)))


def open_all(path):
    files, tokenizer = open_weights(path), Tokenizer(path)
    read_generation_config(path, files.config.vocab_size, tokenizer)
    ChatTemplate(path, tokenizer)


def header_size(path):
    return min(each.offset for each in read_header(path)[1])


@pytest.mark.parametrize(
    "changes,named",
    [
        ({"general.architecture": "mamba"}, "'mamba' is not supported, only deepseek2, .*smollm3"),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": "two"}, "llama.block_count: Expected `int`"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2.attn_norm"),
        ({"llama.block_count": 1}, "blk.1.* beyond its block_count"),
        ({"llama.attention.key_length": 1 << 30}, r"attn_q.* has shape \[64, 64\], but"),
        ({"llama.feed_forward_length": [96]}, "needs an entry for each block"),
        ({"llama.expert_count": 8}, "Mixtral"),
        ({"split.count": 2}, "part 1 of 2, so its name must end in -00001-of-00002.gguf"),
        ({"tokenizer.ggml.pre": "falcon"}, "pre-tokenizer 'falcon' is not supported, only .*qwen2"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer 'bert' is not supported"),
        ({"tokenizer.ggml.tokens": TOKENS[1:]}, "258 tokens, but its embedding has 259"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type: Expected `array` of length"),
        ({"tokenizer.ggml.merges": ["ab ab"]}, "'ab ab' makes no token"),
        ({"tokenizer.ggml.eos_token_id": 259}, "eos_token_id 259 is not in the vocabulary"),
        ({"general.sampling.top_p": 2.0}, r"m\.gguf: top_p"),
    ],
)
def test_metadata(tmp_path, changes, named):
    with pytest.raises(InputError, match=named):
        open_all(write_gguf(tmp_path / "m.gguf", changes))


@pytest.mark.parametrize(
    "name,values,named",
    [
        ("blk.1.ffn_up.weight", None, "lacks the tensor blk.1.ffn_up.weight"),
        ("blk.1.ffn_norm.weight", np.ones(63, "f4"), r"shape \[63\], but .* gives \[64\]"),
        ("blk.1.other.weight", np.ones(64, "f4"), "holds blk.1.other.weight"),
    ],
)
def test_tensors(tmp_path, name, values, named):
    with pytest.raises(InputError, match=named):
        open_weights(write_gguf(tmp_path / "m.gguf", tensors={name: values}))


def test_a_scale_that_is_not_finite(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    with path.open("r+b") as file:
        file.seek(open_weights(path).checkpoint.tensors["model.embed_tokens.weight"].offset)
        file.write(np.float16("nan").tobytes())
    with pytest.raises(InputError, match=r"token_embd\.weight .* a scale that is NaN"):
        InProcess(path)


def test_a_file_that_is_cut_short(tmp_path):
    whole, rng = write_gguf(tmp_path / "whole.gguf"), random.Random(0)
    data = whole.read_bytes()
    sizes = [*range(30), *rng.sample(range(header_size(whole)), 60), len(data) // 2, len(data) - 1]
    for size in sizes:
        (path := tmp_path / f"{size}.gguf").write_bytes(data[:size])
        with pytest.raises(InputError, match="cut short"):
            open_all(path)


def damaged_copies(source, folder, count):
    """Half of the damage is to the numbers that follow a name: its type, shape or value."""
    data, end, rng = source.read_bytes(), header_size(source), random.Random(source.name)
    metadata, tensors = read_header(source)
    names = [each.encode() for each in (*metadata, *(each.name for each in tensors))]
    ends = [data.index(name) + len(name) for name in names if name in data]
    for index in range(count):
        at = rng.choice([rng.randrange(end), rng.choice(ends) + rng.choice([0, 4, 4, 4, 8, 12])])
        number = rng.choice(EXTREMES).to_bytes(8, "little")
        patch = rng.choice([number, number[:4], number[:4], rng.randbytes(1), bytes(64)])
        path = folder / f"{index}.gguf"
        path.write_bytes(data[:at] + patch + data[at + len(patch) :])
        yield path
        path.unlink()


def check_damaged(source, folder, count, read):
    read(source)
    refused = 0
    tracemalloc.start()
    try:
        for path in damaged_copies(source, folder, count):
            try:
                read(path)
            except InputError as error:
                assert (
                    str(error).isprintable() and len(str(error)) < 600 and path.name in str(error)
                )
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 1 << 25 and refused > count / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("count", [100, pytest.param(1500, marks=pytest.mark.slow)])
def test_random_damage(tmp_path, count):
    check_damaged(write_gguf(tmp_path / "whole.gguf"), tmp_path, count, open_all)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", sorted(tiny.REFERENCE.glob("gguf/*")), ids=lambda path: path.stem
)
def test_random_damage_to_each_family(tmp_path, source):
    check_damaged(source, tmp_path, 250, open_weights)
