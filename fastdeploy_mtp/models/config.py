"""A model's architecture, read from config.json. Nothing here needs Paddle."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.files import read_json
from fastdeploy_mtp.models.rope import Rope
from fastdeploy_mtp.quantization.settings import Quantization, parse_quantization

Size = Annotated[int, msgspec.Meta(gt=0)]
_FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM"}


@dataclass(frozen=True)
class LayerShape:
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    rms_norm_eps: float = 1e-6
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")

    @property
    def query_size(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_key_value_heads * self.head_dim


@dataclass(frozen=True)
class ModelConfig:
    layer: LayerShape
    rope: Rope
    quantization: Quantization
    num_hidden_layers: Size
    vocab_size: Size
    max_position_embeddings: Size = 2048
    tie_word_embeddings: bool = False


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    settings = {key: value for key, value in read_json(path).items() if value is not None}
    try:
        _refuse_unsupported(settings)
        parts = {
            "layer": _layer_settings(settings),
            "rope": _rope_settings(settings),
            "quantization": parse_quantization(settings.get("quantization_config", {})),
        }
        return msgspec.convert({**settings, **parts}, ModelConfig)
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} lacks {error}") from None


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    if "base_fingerprint" in settings:
        raise ValueError('this is an MTP head; name it as "model" in speculative_config')
    family = settings["model_type"]
    architectures = settings.get("architectures") or [_FAMILIES.get(family, family)]
    if _FAMILIES.get(family) not in architectures:
        raise ValueError(
            f"{architectures[0]} (model_type {family!r}) is not supported, "
            f"only {' and '.join(_FAMILIES.values())}"
        )
    if settings.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act {settings['hidden_act']!r} is not supported")
    for switch in ("use_sliding_window", "rope_interleaved"):
        if settings.get(switch):
            raise ValueError(f"{switch} is not supported")


def _layer_settings(settings: dict[str, Any]) -> dict[str, Any]:
    heads = settings["num_attention_heads"]
    is_qwen2 = settings["model_type"] == "qwen2"
    attention_bias = settings.get("attention_bias", False)
    return {
        "num_key_value_heads": heads,
        "head_dim": settings["hidden_size"] // heads,
        **settings,
        "qkv_bias": is_qwen2 or attention_bias,
        "output_bias": attention_bias and not is_qwen2,
    }


def _rope_settings(settings: dict[str, Any]) -> dict[str, Any]:
    rope = {**settings, **settings.get("rope_parameters", {}), **settings.get("rope_scaling", {})}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    return {**rope, "rope_type": rope.get("type") or rope.get("rope_type", "default")}
