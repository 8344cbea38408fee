"""What the JSON files in a model's folder would say, from a GGUF file's metadata."""

from pathlib import Path

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.architectures import Settings, read_architecture
from fastdeploy_mtp.formats.gguf.blocks import check_complete, vocab_size
from fastdeploy_mtp.formats.gguf.model import GgufModel, open_model
from fastdeploy_mtp.formats.gguf.reader import Strings
from fastdeploy_mtp.formats.gguf.vocabulary import TOKENS, named_token_ids, read_tokens

_KEYS = {
    "num_hidden_layers": "layers",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention_head_count",
    "rms_norm_eps": "attention_layer_norm_rms_epsilon",
}
_SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}
_TEMPLATE = "tokenizer.chat_template"


def _config(model: GgufModel) -> Settings:
    architecture, given = read_architecture(model)
    check_complete(model, given)
    tokens = model.metadata.get(TOKENS)
    if isinstance(tokens, Strings) and tokens.count != vocab_size(model):
        raise InputError(
            f"{model.path} lists {tokens.count} tokens, but its embedding has {vocab_size(model)}"
        )
    has_mtp = model.has("nextn.eh_proj.weight", given.layers)
    return {
        "model_type": architecture.model_type,
        "vocab_size": vocab_size(model),
        "intermediate_size": given.mlp_size(0) or None,
        "num_key_value_heads": given.kv_heads(0),
        "head_dim": given.head_dim(0),
        "sliding_window": given.attention_sliding_window or None,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": model.has("attn_q.bias", 0) or model.has("attn_output.bias", 0),
        "mlp_bias": model.has("ffn_down.bias", 0),
        "num_nextn_predict_layers": given.nextn_predict_layers * has_mtp,
        **{key: getattr(given, field) for key, field in {**_KEYS, **architecture.keys}.items()},
        **architecture.derive(model, given),
    }


def _generation_config(model: GgufModel) -> Settings:
    named = named_token_ids(model)
    return {
        "eos_token_id": [named[each] for each in ("eos", "eot", "eom") if each in named],
        **{
            key: model.get(f"general.sampling.{own}", kind, None)
            for key, (own, kind) in _SAMPLING.items()
        },
    }


def _tokenizer_config(model: GgufModel) -> Settings:
    tokens = read_tokens(model)
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": model.get(key, str)
        for key in model.metadata
        if f"{key}.".startswith(f"{_TEMPLATE}.")
    }
    named = {f"{name}_token": tokens[index] for name, index in named_token_ids(model).items()}
    return {"chat_template": templates, **named}


_FILES = {
    "config.json": _config,
    "generation_config.json": _generation_config,
    "tokenizer_config.json": _tokenizer_config,
}


def settings_as_in(file_name: str, path: Path) -> Settings:
    return _FILES[file_name](open_model(path)) if file_name in _FILES else {}


def names_of_origin(path: Path) -> list[str]:
    """What the file calls the model, and the models that it was made from."""
    model = open_model(path)
    keys = (
        key
        for key, value in model.metadata.items()
        if key.startswith("general.") and key.endswith((".name", ".repo_url", ".repository"))
        if isinstance(value, str) and ".dataset." not in key
    )
    return [model.metadata[key].replace(" ", "-") for key in keys]
