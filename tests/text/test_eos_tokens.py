"""An answer ends at its end token, whichever file names that."""

import json

import pytest
import tokenizers

from fastdeploy_mtp import InputError
from fastdeploy_mtp.text.eos_tokens import read_eos_token_ids
from fastdeploy_mtp.text.tokenizer import Tokenizer

WORDS = ["a", "b", "c", "</s>"]  # Qwen's vocabulary has that as an ordinary word.


def ends(folder, special=(), added=(), **files):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return set(map(tokenizer.id_to_token, read_eos_token_ids(folder, 8, Tokenizer(folder))))


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config": {"eos_token_id": [0, 4]}},
        {"generation_config": {"eos_token_id": 0}, "config": {"eos_token_id": 4}},
        {"config": {"eos_token_id": None, "text_config": {"eos_token_id": [0, 4]}}},
        {"config": {"eos_token_id": 0}, "tokenizer_config": {"eos_token": "<stop>"}},
        {"config": {"eos_token_id": 0}, "special_tokens_map": {"eos_token": {"content": "<stop>"}}},
        {"tokenizer_config": {"eos_token": "a", "eot_token": "<stop>"}},
    ],
)
def test_every_file_counts(tmp_path, files):
    assert ends(tmp_path, added=["<stop>"], **files) == {"a", "<stop>"}


@pytest.mark.parametrize(
    "special,added,expected",
    [
        (["<eos>", "<start_of_turn>", "<end_of_turn>"], ["</s>"], {"<eos>", "<end_of_turn>"}),
        (["<|turn>", "<turn|>", "<|tool_response>"], [], {"<turn|>", "<|tool_response>"}),
        (["<|endoftext|>", "<|user|>", "<|end|>"], [], {"<|endoftext|>", "<|end|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], [], {"<|return|>", "<|call|>"}),
        (["</s>"], ["<|im_end|>"], {"</s>", "<|im_end|>"}),
        (["<1>", "<2>", "<3>", "<4>", "<|im_end|>"], [], set()),
    ],
    ids=["Gemma 3", "Gemma 4", "Phi", "gpt-oss", "a fine-tune", "beyond the model's vocabulary"],
)
def test_known_ends_count_though_no_file_names_them(tmp_path, special, added, expected):
    assert ends(tmp_path, special, added) == expected


def test_an_id_beyond_the_vocabulary_is_named(tmp_path):
    with pytest.raises(InputError, match=r"config\.json: eos_token_id 8"):
        ends(tmp_path, config={"text_config": {"eos_token_id": 8}})
