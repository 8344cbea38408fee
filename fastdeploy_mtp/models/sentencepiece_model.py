"""Builds a tokenizer that splits text as a SentencePiece BPE model does."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.files import read_json

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_Kind = ModelProto.SentencePiece


def convert_sentencepiece(path: Path) -> Tokenizer:
    try:
        model = ModelProto.FromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise InputError(f"{path} is not a SentencePiece model: {error}") from None
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise InputError(f"{path} is not a SentencePiece BPE model, the only kind that is read")
    settings = {
        **read_json(path.with_name("special_tokens_map.json"), required=False),
        **read_json(path.with_name("tokenizer_config.json"), required=False),
    }
    vocabulary = {each.piece: index for index, each in enumerate(model.pieces)}
    try:
        added = _added_tokens(model, settings, path.parent, vocabulary)
        unknown = model.pieces[model.trainer_spec.unk_id].piece
        has_bytes = model.trainer_spec.byte_fallback
        tokenizer = Tokenizer(
            models.BPE(
                vocabulary,
                _merges(model),
                unk_token=unknown,
                fuse_unk=True,
                byte_fallback=has_bytes,
            )
        )
        tokenizer.add_tokens(
            [AddedToken(text, normalized=False, special=added[text]) for text in added]
        )
        tokenizer.post_processor = _frame(model, settings, vocabulary)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the tokenizer's files in {path.parent} disagree: {error!r}") from None
    tokenizer.normalizer = _normalizer(model.normalizer_spec)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] * model.normalizer_spec.add_dummy_prefix
    tokenizer.decoder = decoders.Sequence(steps + strip)
    return tokenizer


def _merges(model: Any) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece with the best score."""
    scores = {each.piece: each.score for each in model.pieces if each.type == _Kind.NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _text(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _added_tokens(
    model: Any, settings: dict[str, Any], folder: Path, vocabulary: dict[str, int]
) -> dict[str, bool]:
    """Says whether each is special, and puts those that the model lacks into `vocabulary`."""
    whole = (_Kind.CONTROL, _Kind.UNKNOWN, _Kind.USER_DEFINED)
    added = {p.piece: p.type != _Kind.USER_DEFINED for p in model.pieces if p.type in whole}
    for text, token_id in read_json(folder / "added_tokens.json", required=False).items():
        vocabulary[text], added[text] = token_id, False
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        vocabulary[_text(token)], added[_text(token)] = int(token_id), token.get("special", False)
    named = [value for key, value in settings.items() if key.endswith("_token")]
    for token in [*named, *(settings.get("additional_special_tokens") or [])]:
        if isinstance(token, str | dict) and _text(token) in vocabulary:
            added[_text(token)] = True
    return added


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), "")]
    steps += [normalizers.Prepend(_SPACE)] * spec.add_dummy_prefix
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])


def _frame(model: Any, settings: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    """Adds the tokens around a plain prompt."""
    is_llama = "Llama" in settings.get("tokenizer_class", "Llama")
    template, tokens = ["$A"], []
    for end, place, by_default in (("bos", 0, is_llama), ("eos", 2, False)):
        if settings.get(f"add_{end}_token", by_default):
            text = _text(
                settings.get(f"{end}_token") or getattr(model.trainer_spec, f"{end}_piece")
            )
            template.insert(place, end)
            tokens.append({"id": end, "ids": [vocabulary[text]], "tokens": [text]})
    return processors.TemplateProcessing(single=template, special_tokens=tokens)
