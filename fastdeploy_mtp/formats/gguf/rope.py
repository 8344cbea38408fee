"""Gives transformers' `rope_parameters` for a GGUF model."""

import math
from typing import Any

import numpy as np

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.finite import check_finite
from fastdeploy_mtp.formats.gguf.hparams import Hparams
from fastdeploy_mtp.formats.gguf.model import GgufModel

_DIVISORS, _SHORT, _LONG = ROPE_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_STILL = 1e20  # A frequency that is divided by more than this does not turn.


def rope_parameters(model: GgufModel, given: Hparams) -> dict[str, Any]:
    factor = given.rope_scaling_factor or given.rope_scale_linear or 1.0
    factor = 1.0 if given.rope_scaling_type == "none" else factor
    original = given.rope_scaling_original_context_length or given.context_length
    found: dict[str, Any] = {
        "rope_theta": given.rope_freq_base,
        "original_max_position_embeddings": original,
        "llama_4_scaling_beta": given.attention_temperature_scale,
    }
    has_factors = any(name in model.tensors for name in ROPE_TENSORS)
    if given.rope_scaling_type == "yarn":
        if has_factors:
            raise InputError(f"{model.path}: YaRN beside tensors of RoPE factors is not supported")
        optional = {
            "attention_factor": given.rope_scaling_yarn_attn_factor,
            "beta_fast": given.rope_scaling_yarn_beta_fast,
            "beta_slow": given.rope_scaling_yarn_beta_slow,
            "truncate": given.rope_scaling_yarn_truncate,
        }
        found |= {key: value for key, value in optional.items() if value is not None}
        return found | {"rope_type": "yarn", "factor": factor}
    if not has_factors:
        return found | {"rope_type": "default" if factor == 1 else "linear", "factor": factor}
    names = _SHORT, _LONG
    if _DIVISORS in model.tensors:  # Llama 3's scaling, which is the same for every length
        names, found["original_max_position_embeddings"] = (_DIVISORS,) * 2, given.context_length
    short, long = ((_factors(model, name) * factor).tolist() for name in names)
    return found | {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "attention_factor": given.rope_scaling_attn_factor,
    }


def proportional_rope(model: GgufModel, given: Hparams) -> dict[str, Any]:
    """Gemma 4's, in which only the first frequencies turn."""
    turning = _factors(model, _DIVISORS) < _STILL
    return {
        "rope_type": "proportional",
        "rope_theta": given.rope_freq_base,
        "partial_rotary_factor": share(int(turning.sum()), len(turning)),
    }


def share(part: int, whole: int) -> float:
    """Rounded up, so that rounding its product with `whole` down gives `part` again."""
    return math.nextafter(part / whole, 1)


def _factors(model: GgufModel, name: str) -> np.ndarray:
    if not (tensor := model.tensors.get(name)):
        raise InputError(f"{model.path} lacks the tensor {name}")
    if len(tensor.shape) != 1:
        raise InputError(f"{tensor} has shape {list(tensor.shape)}; expected a vector")
    check_finite(tensor, values := tensor.read())
    return values.astype(np.float64)
