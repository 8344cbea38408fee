"""Builds a tokenizer that splits text as a SentencePiece BPE model does."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.merges import merges_by_score
from fastdeploy_mtp.formats.tokenizer.settings import (
    add_listed_tokens,
    named_tokens,
    read_tokenizer_settings,
)

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_Kind = ModelProto.SentencePiece


def convert_sentencepiece(path: Path) -> Tokenizer:
    try:
        model = ModelProto.FromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise InputError(f"{path} is not a SentencePiece model: {error}") from None
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise InputError(f"{path} is not a SentencePiece BPE model, the only kind that is read")
    vocabulary = {each.piece: index for index, each in enumerate(model.pieces)}
    whole = (_Kind.CONTROL, _Kind.UNKNOWN, _Kind.USER_DEFINED)
    added = {p.piece: p.type != _Kind.USER_DEFINED for p in model.pieces if p.type in whole}
    added |= add_listed_tokens(path.parent, vocabulary)
    unknown, has_bytes = (
        model.pieces[model.trainer_spec.unk_id].piece,
        model.trainer_spec.byte_fallback,
    )
    tokenizer = Tokenizer(
        models.BPE(
            vocabulary, _merges(model), unk_token=unknown, fuse_unk=True, byte_fallback=has_bytes
        )
    )
    tokenizer.add_tokens([AddedToken(t, normalized=False, special=added[t]) for t in added])
    tokenizer.post_processor = _frame(model, path.parent, vocabulary)
    tokenizer.normalizer = _normalizer(model.normalizer_spec)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] * model.normalizer_spec.add_dummy_prefix
    tokenizer.decoder = decoders.Sequence(steps + strip)
    return tokenizer


def _merges(model: Any) -> list[tuple[str, str]]:
    return merges_by_score({p.piece: p.score for p in model.pieces if p.type == _Kind.NORMAL})


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), "")]
    steps += [normalizers.Prepend(_SPACE)] * spec.add_dummy_prefix
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])


def _frame(model: Any, folder: Path, vocabulary: dict[str, int]) -> Any:
    """Adds the tokens around a plain prompt."""
    settings = read_tokenizer_settings(folder)
    is_llama = "Llama" in str(settings.get("tokenizer_class", "Llama"))
    template, tokens = ["$A"], []
    for end, place, by_default in (("bos", 0, is_llama), ("eos", 2, False)):
        if settings.get(f"add_{end}_token", by_default):
            own = getattr(model.trainer_spec, f"{end}_piece")
            if (text := named_tokens(settings).get(f"{end}_token", own)) not in vocabulary:
                raise InputError(f"the tokenizer in {folder} lacks its {end}_token, {text!r}")
            template.insert(place, end)
            tokens.append({"id": end, "ids": [vocabulary[text]], "tokens": [text]})
    return processors.TemplateProcessing(single=template, special_tokens=tokens)
