"""Models that come without tokenizer.json."""

import importlib.util
import json
import random

import pytest
import sentencepiece
import tokenizers

from fastdeploy_mtp import LLM, GuidedDecodingParams, InputError
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests import tiny
from tests.support import ROOT, run

CORPUS = ROOT / "LICENSE"
PIECES = ["the", " License", "  ", " ", "\n", "\t", "é", "水", "🙂", "1931", "ﬁ", "Work", "s", "("]


def train(folder, **options):
    with (folder / "tokenizer.model").open("wb") as file:
        defaults = {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True}
        sentencepiece.SentencePieceTrainer.train(
            input=CORPUS, model_writer=file, minloglevel=2, **defaults | options
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize(
    "options", [LLAMA, {}, LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["19"]}]
)
def test_text_is_split_as_sentencepiece_splits_it(tmp_path, options):
    reference, rng = train(tmp_path, **options), random.Random(0)
    tokenizer = Tokenizer(tmp_path)
    texts = ["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(300)]
    for text in [*texts, CORPUS.read_text()]:
        token_ids = reference.encode(text)
        assert tokenizer.encode(text) == [reference.bos_id(), *token_ids]
        assert tokenizer.decode(token_ids) == reference.decode(token_ids)
    assert tokenizer.literal_encoder()("a </s>") == reference.encode("a </s>")


def test_added_tokens_keep_their_ids(tmp_path):
    train(tmp_path, **LLAMA)
    (tmp_path / "added_tokens.json").write_text('{"<think>": 610, "<|end|>": 605}')
    settings = {"tokenizer_class": "Ernie4_5_Tokenizer", "sep_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("<think><|end|></s>") == [610, 605, 2]
    assert tokenizer.decode([610, 605, 2]) == "<think>"


def test_a_grammar_works_with_a_sentencepiece_model(tmp_path):
    model = tiny.write_model(tmp_path)
    (model / "tokenizer.json").unlink()
    train(model, vocab_size=tiny.VOCAB_SIZE, byte_fallback=False, eos_id=258, **LLAMA)
    with LLM(model) as llm:
        result = run(llm, "the", guided_decoding=GuidedDecodingParams(choice=["License", "Work"]))
    assert result.outputs.text in ("License", "Work")


def test_other_models_are_refused(tmp_path):
    with pytest.raises(InputError, match="has no tokenizer"):
        Tokenizer(tmp_path)
    (tmp_path / "vocab.json").write_text("{}")
    with pytest.raises(InputError, match=r"neither merges\.txt"):
        Tokenizer(tmp_path)
    train(tmp_path, model_type="unigram", vocab_size=500)
    with pytest.raises(InputError, match="BPE"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    with pytest.raises(InputError, match=r"tokenizer\.model is not a SentencePiece"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer"])
def test_a_vocabulary_with_merges_goes_through_paddlenlp(tmp_path, kind):
    stock = tokenizers.Tokenizer.from_file(str(locate(tiny.SMOLLM2) / "tokenizer.json"))
    stock.model.save(str(tmp_path))
    settings = {"tokenizer_class": kind, "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if not importlib.util.find_spec("paddlenlp"):
        with pytest.raises(InputError, match=r"\[paddlenlp\]"):
            Tokenizer(tmp_path)
        pytest.skip("the paddlenlp extra is not installed, so only its absence was tested")
    text = "The tide rises twice a day, in 水.<|im_end|>"
    assert Tokenizer(tmp_path).encode(text) == stock.encode(text).ids
