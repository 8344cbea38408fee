"""The tokenizer, chat template and sampling defaults in a GGUF file."""

import pytest
from llguidance import LLMatcher

from fastdeploy_mtp.chat.template import ChatTemplate
from fastdeploy_mtp.formats.gguf.splitting import SPLITTINGS
from fastdeploy_mtp.formats.tokenizer import read_tokenizer
from fastdeploy_mtp.sampling.grammar_tokenizer import grammar_tokenizer
from fastdeploy_mtp.text.generation_config import read_generation_config
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests.gguf_files import write_gguf

TEXT = "I'LL say HelloWorld's 12345 中文ab मैं 🦙\n\n  x/\n"
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", "a", "b", "ab", "▁a", "<tag>", "[PAD265]"]
MARKED_SPACES = {
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 5 + [4, 5],
    "tokenizer.ggml.scores": [0.0] * 262 + [-2.0, -1.0, 0.0, 0.0],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
}


@pytest.mark.parametrize(
    "pre,words",
    [
        ("smollm", "I|'|LL| say| HelloWorld|'s| |1|2|3|4|5| 中文ab| म|ैं| 🦙|\n\n | x|/|\n"),
        ("llama-bpe", "I|'LL| say| HelloWorld|'s| |123|45| 中文ab| म|ैं| 🦙\n\n| | x|/\n"),
        ("qwen35", "I|'LL| say| HelloWorld|'s| |1|2|3|4|5| 中文ab| मैं| 🦙\n\n| | x|/\n"),
        ("gpt-4o", "I'LL| say| Hello|World's| |123|45| 中文ab| मैं| 🦙\n\n| | x|/\n"),
        ("tekken", "I|'LL| say| Hello|World|'s| |1|2|3|4|5| 中文ab| मैं| 🦙\n\n| | x|/\n"),
        ("kimi-k2", "I'LL| say| Hello|World's| |123|45| |中文|ab| मैं| 🦙\n\n| | x|/\n"),
        ("deepseek-v3", "I|'LL| say| HelloWorld|'s| |123|45| |中文|ab| मैं| 🦙\n\n| | x|/\n"),
    ],
)
def test_splitting(tmp_path, pre, words):
    tokenizer = Tokenizer(write_gguf(tmp_path / "m.gguf", {"tokenizer.ggml.pre": pre}))
    spans = tokenizer._tokenizer.pre_tokenizer.pre_tokenize_str(TEXT)
    assert "|".join(TEXT[start:end] for _, (start, end) in spans) == words
    assert tokenizer.decode(token_ids := tokenizer.encode(TEXT)) == TEXT
    assert (token_ids[0] == 257) == SPLITTINGS[pre].adds_bos
    assert tokenizer.token_id("ab") in token_ids


@pytest.mark.parametrize(
    "kind,pieces",
    [
        ("llama", "<s> ▁a b ▁a b <tag> ▁ <0xC3> <0xA9>"),  # By their scores, and with a space first
        ("gemma4", "<s> ab ▁ ab <tag> <0xC3> <0xA9>"),
    ],
)
def test_marked_spaces(tmp_path, kind, pieces):
    path = write_gguf(tmp_path / "m.gguf", MARKED_SPACES | {"tokenizer.ggml.model": kind})
    tokenizer = Tokenizer(path)
    assert tokenizer.encode("ab ab<tag>é") == list(map(PIECES.index, pieces.split()))
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT and tokenizer.size == len(PIECES) - 1
    for_grammars = grammar_tokenizer(read_tokenizer(path), len(PIECES), [2])
    matcher = LLMatcher(for_grammars, LLMatcher.grammar_from_regex(" ?ab é"))
    assert matcher.consume_tokens(tokenizer.encode("ab é", add_special_tokens=False))
    assert matcher.is_accepting()


def test_template_ends_and_defaults(tmp_path):
    changes = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.ggml.eot_token_id": 256,
        "tokenizer.ggml.add_bos_token": True,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    tokenizer = Tokenizer(path := write_gguf(tmp_path / "m.gguf", changes))
    template = ChatTemplate(path, tokenizer)
    chat = template.encode_messages([{"role": "user", "content": "ab"}])
    assert chat.token_ids == tokenizer.encode("ab") == [257, tokenizer.token_id("ab")]
    assert template._sources.keys() == {"default", "tool_use"}
    generation = read_generation_config(path, 259, tokenizer)
    assert generation.eos_token_ids == {256, 258}
    assert (generation.defaults.temperature, generation.defaults.top_k) == (0.6, 20)
