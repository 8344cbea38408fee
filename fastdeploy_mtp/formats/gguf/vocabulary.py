"""Builds the text of a tokenizer.json from a GGUF file's metadata."""

import functools
from pathlib import Path
from typing import Annotated, Any

import msgspec
from gguf import TokenType

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.model import GgufModel, open_model
from fastdeploy_mtp.formats.gguf.splitting import SPLITTINGS
from fastdeploy_mtp.formats.merges import merges_by_score

TOKENS = "tokenizer.ggml.tokens"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_NAMED = {"unk": "unknown", "pad": "padding", **{n: n for n in ("bos", "eos", "eot", "eom")}}
_NAMED_IN_SENTENCEPIECE = {"unk": 0, "bos": 1, "eos": 2}
_SPECIAL = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED}
_ADDED = {*_SPECIAL, TokenType.USER_DEFINED}
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_BYTE_LEVEL = {
    "type": "ByteLevel",
    **dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False),
}
_Json = dict[str, Any]


@functools.lru_cache(maxsize=1)
def read_tokens(model: GgufModel) -> list[str]:
    return model.get(TOKENS, list[str])


def named_token_ids(model: GgufModel) -> dict[str, int]:
    """Such as "bos"."""
    is_sentencepiece = model.get("tokenizer.ggml.model", str) == "llama"
    defaults = _NAMED_IN_SENTENCEPIECE if is_sentencepiece else {}
    found, size = {}, len(read_tokens(model))
    for name, own in _NAMED.items():
        token_id = model.get(key := f"tokenizer.ggml.{own}_token_id", int, defaults.get(name))
        if token_id is not None and 0 <= token_id < size:
            found[name] = token_id
        elif token_id is not None and name != "pad":  # Many models pad with -1.
            raise InputError(f"{model.path}: {key} {token_id} is not in the vocabulary")
    return found


def convert_gguf(path: Path) -> str:
    model = open_model(path)
    if (name := model.get("tokenizer.ggml.model", str)) not in _KINDS:
        raise InputError(
            f"{path}: the tokenizer {name[:64]!r} is not supported, only {', '.join(_KINDS)}"
        )
    tokens = read_tokens(model)
    types = _for_each_token(model, "token_type", int, TokenType.NORMAL)
    # The converter pads the vocabulary to the size of the embedding.
    size = next((i + 1 for i in reversed(range(len(types))) if types[i] != TokenType.UNUSED), 0)
    vocabulary = dict(zip(tokens, range(size), strict=False))
    parts, adds_bos = _KINDS[name](model, vocabulary, types)
    parts["model"] |= {"type": "BPE", "vocab": vocabulary}
    strips = name == "llama" and model.get("general.architecture", str) == "phi3"
    added = [
        {
            "id": index,
            "content": text,
            "special": types[index] in _SPECIAL,
            "rstrip": strips and text not in _PHI3_KEEPS_SPACE_AFTER,
            **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
        }
        for text, index in vocabulary.items()
        if types[index] in _ADDED and text
    ]
    whole = {"version": "1.0", "added_tokens": added, "post_processor": _frame(model, adds_bos)}
    return msgspec.json.encode(whole | parts).decode()


def _for_each_token(model: GgufModel, key: str, kind: type, default: Any) -> list[Any]:
    size = len(read_tokens(model))
    length = msgspec.Meta(min_length=size, max_length=size)
    one_each = Annotated[list[kind], length]  # type: ignore[valid-type]
    return model.get(f"tokenizer.ggml.{key}", one_each, None) or [default] * size


def _byte_level(
    model: GgufModel, vocabulary: dict[str, int], types: list[int]
) -> tuple[_Json, bool]:
    if (name := model.get("tokenizer.ggml.pre", str)) not in SPLITTINGS:
        raise InputError(
            f"{model.path}: the pre-tokenizer {name[:64]!r} is not supported, only "
            + ", ".join(sorted(SPLITTINGS))
        )
    patterns, ignores_merges, adds_bos = SPLITTINGS[name]
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    splits = [split | {"pattern": {"Regex": each}} for each in patterns]
    composes = model.get("tokenizer.ggml.normalizer.nfc", bool, False)
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {"merges": _listed_merges(model, vocabulary), "ignore_merges": ignores_merges},
    }, adds_bos


def _sentencepiece(
    model: GgufModel, vocabulary: dict[str, int], types: list[int]
) -> tuple[_Json, bool]:
    scores = _for_each_token(model, "scores", float, 0.0)
    normal = {text: scores[i] for text, i in vocabulary.items() if types[i] == TokenType.NORMAL}
    return _with_marked_spaces(model, merges_by_score(normal), adds_space=True), True


def _gemma4(model: GgufModel, vocabulary: dict[str, int], types: list[int]) -> tuple[_Json, bool]:
    return _with_marked_spaces(model, _listed_merges(model, vocabulary), adds_space=False), True


_KINDS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}


def _with_marked_spaces(model: GgufModel, merges: list[Any], adds_space: bool) -> _Json:
    adds_space = model.get("tokenizer.ggml.add_space_prefix", bool, adds_space)
    normalizers = [{"type": "Prepend", "prepend": _SPACE}] * adds_space
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    unknown = named_token_ids(model).get("unk")
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, _replace(" ", _SPACE)]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "merges": merges,
            "byte_fallback": True,
            "unk_token": None if unknown is None else read_tokens(model)[unknown],
        },
    }


def _replace(old: str, new: str) -> _Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _listed_merges(model: GgufModel, vocabulary: dict[str, int]) -> list[str]:
    merges = model.get("tokenizer.ggml.merges", list[str])
    for merge in merges:  # The tokenizers library may panic at these.
        if merge.replace(" ", "") not in vocabulary:
            raise InputError(f"{model.path}: the merge {merge[:64]!r} makes no token")
    return merges


def _frame(model: GgufModel, adds_bos: bool) -> _Json:
    """Adds the tokens around a plain prompt."""
    named, tokens = named_token_ids(model), {}
    template = [{"Sequence": {"id": "A", "type_id": 0}}]
    for end, place, by_default in (("bos", 0, adds_bos), ("eos", 2, False)):
        if model.get(f"tokenizer.ggml.add_{end}_token", bool, by_default) and end in named:
            template.insert(place, {"SpecialToken": {"id": end, "type_id": 0}})
            text = read_tokens(model)[named[end]]
            tokens[end] = {"id": end, "ids": [named[end]], "tokens": [text]}
    return {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": tokens,
    }
