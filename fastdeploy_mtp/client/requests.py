"""Checks prompts and options against the model, so that the engine only sees what it can serve."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from fastdeploy_mtp.config import EngineConfig, refuse_unknown
from fastdeploy_mtp.engine.request import allowed_cuts
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import Sampling
from fastdeploy_mtp.sampling_params import SamplingParams, check_number
from fastdeploy_mtp.text.chat_template import ChatTemplate, Message
from fastdeploy_mtp.text.generation_config import read_generation_config
from fastdeploy_mtp.text.tokenizer import Tokenizer, check_unicode

PromptInput = str | Sequence[int] | Mapping[str, Any]
_PROMPT_KEYS = ["prompt", "prompt_token_ids", "attention_mask_offset", "cache_salt"]
# Below this, dividing by the temperature overflows, and only the likeliest token could win anyway.
_LEAST_TEMPERATURE = 1e-6


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    attention_mask_offset: list[int] | None = None
    cache_salt: str = ""


class RequestBuilder:
    def __init__(self, folder: Path, vocab_size: int, config: EngineConfig) -> None:
        self.tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder, self.tokenizer)
        self._generation = read_generation_config(folder, vocab_size, self._template.eos_token_id)
        self._vocab_size = vocab_size
        self._max_step_rows = config.max_num_batched_tokens
        self._eos_token_ids = self._generation.eos_token_ids

    def chat_prompt(self, messages: Sequence[Message], cache_salt: str | None = None) -> Prompt:
        text, token_ids = self._template.encode(messages)
        prompt = self.prompt({"prompt_token_ids": token_ids, "cache_salt": cache_salt})
        return replace(prompt, text=text)

    def prompt(self, given: PromptInput) -> Prompt:
        if not isinstance(given, Mapping):
            given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
        refuse_unknown("prompt key", given, _PROMPT_KEYS)
        text, token_ids = given.get("prompt"), given.get("prompt_token_ids")
        if (text is None) == (token_ids is None) or not isinstance(text, str | None):
            raise InputError('a prompt needs either "prompt" text or "prompt_token_ids"')
        token_ids = self._token_ids(
            "prompt", token_ids if text is None else self.tokenizer.encode(text)
        )
        if not token_ids:
            raise InputError("the prompt is empty")
        salt = given.get("cache_salt") or ""
        if not isinstance(salt, str):
            raise InputError("cache_salt must be a string")
        check_unicode("cache_salt", salt)
        offsets = self._mask_offsets(given.get("attention_mask_offset"), len(token_ids))
        return Prompt(text, token_ids, offsets, salt)

    def sampling(self, params: SamplingParams, prompt: Prompt, max_model_len: int) -> Sampling:
        if not isinstance(params, SamplingParams):
            raise InputError(f"expected SamplingParams, not {type(params).__name__}")
        params = replace(params)  # Checks again what may have been assigned since.
        room = max_model_len - len(prompt.token_ids)
        if room < max(1, params.min_tokens):
            raise InputError(
                f"the prompt has {len(prompt.token_ids)} tokens, which leaves no room for "
                f"{f'min_tokens {params.min_tokens}' if room > 0 else 'an answer'} within "
                f"max_model_len {max_model_len}"
            )
        defaults = self._generation.defaults
        temperature = float(_first(params.temperature, defaults.temperature, 1))
        max_tokens = max(params.min_tokens, _first(params.max_tokens, defaults.max_tokens, room))
        stop_token_ids = frozenset(self._token_ids("stop_token_ids", params.stop_token_ids or []))
        biases = params.logit_bias or {}
        biased_ids = self._token_ids("logit_bias", list(biases))
        return Sampling(
            max_tokens=int(min(room, max_tokens)),
            temperature=temperature if temperature >= _LEAST_TEMPERATURE else 0.0,
            top_p=float(_first(params.top_p, defaults.top_p, 1)),
            top_k=max(0, int(_first(params.top_k, defaults.top_k, 0))),
            min_p=float(_first(params.min_p, defaults.min_p, 0)),
            presence_penalty=float(params.presence_penalty or 0),
            frequency_penalty=float(params.frequency_penalty or 0),
            repetition_penalty=float(params.repetition_penalty or defaults.repetition_penalty or 1),
            logit_bias=dict(zip(biased_ids, map(float, biases.values()), strict=True)),
            seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
            min_tokens=int(params.min_tokens),
            stop_token_ids=stop_token_ids
            | (frozenset() if params.ignore_eos else self._eos_token_ids),
            num_logprobs=None if params.logprobs is None else int(params.logprobs),
            speculative=params.speculative,
        )

    def _token_ids(self, name: str, values: object) -> list[int]:
        return _integers(f"a token id in {name}", values, self._vocab_size - 1)

    def _mask_offsets(self, given: object, length: int) -> list[int] | None:
        if given is None:
            return None
        offsets = _integers("attention_mask_offset", given, length - 1)
        if len(offsets) != length:
            raise InputError(
                f"attention_mask_offset has {len(offsets)} entries for {length} tokens"
            )
        for position, last_visible in enumerate(offsets):
            if last_visible < position:
                raise InputError(f"attention_mask_offset hides token {position} from itself")
        widest = max(end - start for start, end in pairwise(allowed_cuts(offsets)))
        if widest > self._max_step_rows:
            raise InputError(
                f"attention_mask_offset has a bidirectional block of {widest} tokens, which must "
                f"fit one step, but max_num_batched_tokens is {self._max_step_rows}"
            )
        return offsets


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _integers(name: str, values: object, most: int) -> list[int]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise InputError(f"{name} must come in a list of integers, not {type(values).__name__}")
    for value in values:
        if type(value) is not int or not 0 <= value <= most:
            check_number(name, value, Integral, 0, most)
    return list(map(int, values))
