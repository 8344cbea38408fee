"""How one request chooses its tokens and when it ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from fastdeploy_mtp.errors import InputError

MAX_LOGPROBS = 20
MAX_CHOICES = 128
# Every token is checked against them, on a thread that other requests share.
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 256
MAX_BAD_WORDS = 1024
NO_LIMIT = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class GuidedDecodingParams:
    """The form that the output must take. Exactly one form is given."""

    json: str | Mapping[str, Any] | type | None = None  # a JSON schema, or a pydantic model
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    strict: bool = True  # False skips what cannot be enforced of a schema, instead of refusing it.

    def __post_init__(self) -> None:
        forms = {name: value for name, value in vars(self).items() if name != "strict"}
        given = [name for name, value in forms.items() if value not in (None, False)]
        if len(given) != 1:
            raise InputError(f"guided decoding takes one of {', '.join(forms)}, not {given}")
        if self.choice is not None and not (self.choice and _are_strings(self.choice)):
            raise InputError("a guided choice must be a non-empty list of strings")
        if not isinstance(self.regex, str | None) or not isinstance(self.grammar, str | None):
            raise InputError("a guided regex or grammar must be a string")


@dataclass(kw_only=True)
class SamplingParams:
    """An option left as None comes from the model's generation_config.json, or else is off."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    speculative: bool = True
    prompt_logprobs: int | None = None
    include_stop_str_in_output: bool = False
    bad_words: Sequence[str] | None = None
    bad_words_token_ids: Sequence[int] | None = None
    guided_decoding: GuidedDecodingParams | None = None
    reasoning_max_tokens: int | None = None
    allowed_token_ids: Sequence[int] | None = None
    skip_special_tokens: bool = True
    prediction: str | None = None
    priority: int = 0

    def __post_init__(self) -> None:
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name in ("n", "min_tokens", "priority"):
                check_number(name, value, kind, least, most)
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise InputError("max_tokens must be at least 1, unless the prompt is only scored")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens {self.min_tokens} is above max_tokens {self.max_tokens}")
        for name in (
            "ignore_eos",
            "speculative",
            "include_stop_str_in_output",
            "skip_special_tokens",
        ):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            raise InputError("stop must be a non-empty string or a list of them")
        lengths = [len(text) for text in self.stop_strings]
        if len(lengths) > MAX_STOP_STRINGS or max(lengths, default=0) > MAX_STOP_LENGTH:
            raise InputError(
                f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH} characters"
            )
        if not isinstance(self.stop_token_ids, Sequence | None):
            raise InputError("stop_token_ids must be a list of token ids")
        words = self.bad_words or ()
        if not _are_strings(words) or not all(0 < len(w.strip()) <= MAX_STOP_LENGTH for w in words):
            raise InputError(f"bad_words must list strings of 1 to {MAX_STOP_LENGTH} characters")
        if len(words) > MAX_BAD_WORDS:
            raise InputError(f"bad_words takes up to {MAX_BAD_WORDS} words")
        if not isinstance(self.guided_decoding, GuidedDecodingParams | None):
            raise InputError("guided_decoding must be a GuidedDecodingParams")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise InputError("allowed_token_ids must be a non-empty list of token ids")
        if not isinstance(self.prediction, str | None):
            raise InputError("prediction must be a string")
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        for bias in (self.logit_bias or {}).values():
            check_number("logit_bias", bias, Real, -100, 100)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, MAX_CHOICES),
    "temperature": (Real, 0, 1e6),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, NO_LIMIT),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 1e-6, 1e6),
    "seed": (Integral, -math.inf, math.inf),
    "max_tokens": (Integral, 0, NO_LIMIT),
    "min_tokens": (Integral, 0, NO_LIMIT),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
    "reasoning_max_tokens": (Integral, 0, NO_LIMIT),
    "priority": (Integral, -(2**63), 2**63 - 1),
}


def _are_strings(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(each, str) for each in values)


def check_number(name: str, value: Any, kind: type, least: float, most: float) -> None:
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, kind):
        noun = "an integer" if kind is Integral else "a number"
        raise InputError(f"{name} must be {noun}, not {value!r:.80}")
    if not least <= number <= most:
        raise InputError(f"{name} must be from {least} to {most}, not {value}")
