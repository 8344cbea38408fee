import json
import random

import pytest
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models

from fastdeploy_mtp import InputError
from fastdeploy_mtp.chat.prompt_file import read_prompts
from fastdeploy_mtp.loader.hub import locate
from fastdeploy_mtp.text.detokenizer import Detokenizer, StopStrings
from fastdeploy_mtp.text.tokenizer import Tokenizer
from tests.tiny import SMOLLM2


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(locate(SMOLLM2))


def user(content):
    return [{"role": "user", "content": content}]


def detokenize(tokenizer, prompt, token_ids):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [detokenizer.push(token_id) for token_id in token_ids]


def test_unfinished_characters_are_held_back_wherever_the_prompt_ends(tokenizer):
    text = "🦜 鹦鹉 naïve " * 3
    token_ids = tokenizer.encode(text)
    assert b"".join(map(tokenizer.token_bytes, token_ids)) == text.encode()
    for cut in range(len(token_ids)):
        before = b"".join(map(tokenizer.token_bytes, token_ids[:cut])).decode(errors="ignore")
        assert before + "".join(detokenize(tokenizer, token_ids[:cut], token_ids[cut:])) == text


def test_any_tokens_decode_as_they_would_all_at_once(tokenizer):
    rng = random.Random(0)
    end = tokenizer.encode(".")
    for _ in range(300):
        token_ids = rng.choices(range(rng.choice([260, 49152])), k=30) + end
        assert "".join(detokenize(tokenizer, end, token_ids)) == tokenizer.decode(token_ids)


def test_sentencepiece_spaces_and_byte_fallback(tmp_path):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁a", "b"]
    raw = RawTokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    raw.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    raw.save(str(tmp_path / "tokenizer.json"))
    texts = detokenize(Tokenizer(tmp_path), list("鹦鹉".encode()), [256, *"🦜".encode(), 257, 256])
    assert texts == [" a", "", "", "", "🦜", "b", " a"]


SPACES = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "Llama 2": decoders.Sequence([*SPACES, decoders.Strip(" ", left=1)]),
    "Gemma": decoders.Sequence(SPACES),
    "Metaspace": decoders.Metaspace(),
    "byte-level": decoders.ByteLevel(),
    "WordPiece": decoders.WordPiece(cleanup=False),
    "none": None,
}


@pytest.mark.parametrize("name", DECODERS)
def test_text_is_the_tokenizers_own_after_any_prompt(tmp_path, name):
    words = ["▁a", "b", "▁", "▁水▁", "Ġc", "##d", "<0x0A>", "<0x20>", "<0x7e>"]
    parrot = [f"<0x{byte:02X}>" for byte in "🦜".encode()]
    raw = RawTokenizer(models.BPE({piece: i for i, piece in enumerate(words + parrot)}, []))
    raw.decoder = DECODERS[name]
    raw.add_tokens(added := ["▁▁▁", "\n\n", "<a b>", "ĠĠ"])  # Gemma adds its indents.
    raw.add_special_tokens(["<s>"])
    raw.save(str(tmp_path / "tokenizer.json"))
    runs = [[each] for each in [*words, *added, "<s>"]] + [parrot, ["b", *parrot[:3], "b"]]
    tokenizer, rng = Tokenizer(tmp_path), random.Random(0)
    for _ in range(300):
        prompt, answer = (
            [raw.token_to_id(each) for run in rng.choices(runs, k=k) for each in run]
            for k in (rng.randint(1, 3), 6)
        )
        text = raw.decode(prompt) + "".join(detokenize(tokenizer, prompt, answer))
        assert text == raw.decode(prompt + answer)


def test_a_newer_format_of_tokenizer_is_named(tmp_path):
    saved = {"model": {"vocab": {"version": 0}}, "version": "2.0"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=r"format version 2\.0, which tokenizers 1\.0"):
        Tokenizer(tmp_path)


def cut_at_stops(stops, pieces):
    matcher, text = StopStrings(stops), ""
    for piece in pieces:
        text += matcher.push(piece)
        if matcher.stopped:
            break
    return text + matcher.flush(), matcher.stopped


def test_stop_strings_give_one_result_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=12))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)]
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = (text[: min(matches)[1]], True) if matches else (text, False)
        for pieces in ([text], list(text), [text[:5], text[5:]]):
            assert cut_at_stops(stops, pieces) == expected


PROMPTS = ["Où est la gare?", 'Say "hi", twice']
ANSWERED = [*user(PROMPTS[1]), {"role": "assistant", "content": "hi hi"}]
JSON_LINES = [json.dumps({"prompt": PROMPTS[0]}), json.dumps({"turns": [PROMPTS[1], "more"]})]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "name,lines",
    [
        ("a.txt", ["", PROMPTS[0] + " ", "", PROMPTS[1], ""]),
        ("a.jsonl", JSON_LINES),
        ("a.txt", JSON_LINES),
        ("a.json", json.dumps([PROMPTS[0], {"messages": ANSWERED}], indent=1).split("\n")),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline, name, lines):
    (tmp_path / name).write_bytes(newline.join(lines).encode(encoding))
    assert read_prompts(tmp_path / name) == [user(prompt) for prompt in PROMPTS]


def test_a_bad_line_of_prompts_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n\n{"text": "b"}')
    with pytest.raises(InputError, match="line 3"):
        read_prompts(tmp_path / "a.jsonl")
    (tmp_path / "a.json").write_text("[ ]")
    with pytest.raises(InputError, match="no prompts"):
        read_prompts(tmp_path / "a.json")
