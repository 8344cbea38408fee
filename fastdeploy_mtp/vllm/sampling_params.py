"""vLLM's sampling options, with its defaults, and what each is here."""

import copy
import dataclasses
from dataclasses import InitVar, dataclass
from numbers import Integral
from typing import Any

from fastdeploy_mtp import sampling_params as own
from fastdeploy_mtp.errors import InputError

_NOT_PASSED_ON = (
    "best_of",
    "detokenize",
    "spaces_between_special_tokens",
    "truncate_prompt_tokens",
)


@dataclass
class StructuredOutputsParams:
    json: str | dict[str, Any] | type | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    # There is one back end for grammars, and its JSON always has fixed spacing.
    backend: InitVar[str | None] = None
    disable_any_whitespace: InitVar[bool] = False
    disable_fallback: InitVar[bool] = False

    def __post_init__(self, *_: object) -> None:
        self.guided()

    def guided(self) -> own.GuidedDecodingParams:
        forms: dict[str, Any] = vars(self) | {"json_object": bool(self.json_object)}
        return own.GuidedDecodingParams(**forms)


GuidedDecodingParams = StructuredOutputsParams  # its earlier name


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # As in vLLM, tokenizer.json's decoder decides.
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    logits_processors: Any = None
    extra_args: Any = None

    def __post_init__(self) -> None:
        self.translate()

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def translate(self, priority: int = 0) -> own.SamplingParams:
        if self.best_of not in (None, self.n):
            raise InputError("best_of is not supported, unless it equals n")
        if (length := self.truncate_prompt_tokens) not in (None, -1):
            own.check_number("truncate_prompt_tokens", length, Integral, 1, own.NO_LIMIT)
        options = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        forms = [
            form
            for name in ("structured_outputs", "guided_decoding")
            if (form := options.pop(name))
        ]
        if forms[1:] or not all(isinstance(each, StructuredOutputsParams) for each in forms):
            raise InputError("structured_outputs takes one StructuredOutputsParams")
        for name in ("logits_processors", "extra_args"):
            if options.pop(name):
                raise InputError(f"{name} is not supported")
        for name in _NOT_PASSED_ON:
            del options[name]
        options["reasoning_max_tokens"] = options.pop("thinking_token_budget")
        options["max_tokens"] = own.NO_LIMIT if self.max_tokens is None else self.max_tokens
        guided = forms[0].guided() if forms else None
        return own.SamplingParams(**options, guided_decoding=guided, priority=priority)
