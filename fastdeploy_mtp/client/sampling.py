"""Checks a request's options against the model, so that the engine only sees what it can serve."""

import functools
import random
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastdeploy_mtp.chat.grammar import write_grammar
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder
from fastdeploy_mtp.errors import InputError, PromptTooLongError
from fastdeploy_mtp.ipc.messages import Grammar, Sampling, ThinkingLimit
from fastdeploy_mtp.sampling_params import MAX_BAD_WORDS, SamplingParams
from fastdeploy_mtp.text.generation_config import GenerationConfig
from fastdeploy_mtp.text.tokenizer import check_unicode

# Below this, dividing by the temperature overflows, and only the likeliest token could win anyway.
_LEAST_TEMPERATURE = 1e-6


class SamplingBuilder:
    def __init__(
        self, prompts: PromptBuilder, generation: GenerationConfig, seed: int | None = None
    ) -> None:
        """`seed` fixes those of the requests that bring none, in their order."""
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._prompts = prompts
        self._tokenizer = prompts.tokenizer
        self._token_ids = prompts.token_ids
        self._defaults = generation.defaults
        self._eos_token_ids = generation.eos_token_ids
        self._spell = functools.lru_cache(4 * MAX_BAD_WORDS)(
            functools.partial(prompts.tokenizer.encode, add_special_tokens=False)
        )

    def build(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams], max_model_len: int
    ) -> Iterator[Sampling]:
        """One for each prompt. Neighbours share a grammar, as a large one is slow to write."""
        grammar, written_for = None, None
        for prompt, options in zip(prompts, params, strict=True):
            sampling = self._without_grammar(options, prompt, max_model_len)
            # By identity, since equal schemas may order their properties differently.
            wanted = id(options.guided_decoding), options.ignore_eos, prompt.answer
            if wanted != written_for:
                grammar, written_for = self._grammar(options, prompt), wanted
            if grammar and sampling.allowed:
                raise InputError("allowed_token_ids cannot be used with guided output or tools")
            sampling.grammar = grammar
            yield sampling

    def _without_grammar(
        self, params: SamplingParams, prompt: Prompt, max_model_len: int
    ) -> Sampling:
        if not isinstance(params, SamplingParams):
            raise InputError(f"expected SamplingParams, not {type(params).__name__}")
        params = replace(params)  # Checks again what may have been assigned since.
        room = max_model_len - len(prompt.token_ids)
        if room < max(params.max_tokens != 0, params.min_tokens):
            wanted = f"min_tokens {params.min_tokens}" if room > 0 else "an answer"
            detail = (
                f"the prompt has {len(prompt.token_ids)} tokens, which leaves no room for {wanted}"
            )
            raise PromptTooLongError(len(prompt.token_ids), max_model_len, detail)
        defaults = self._defaults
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
            seed=self._seed(params.seed),
            min_tokens=int(params.min_tokens),
            stop_token_ids=stop_token_ids
            | (frozenset() if params.ignore_eos else self._eos_token_ids),
            num_logprobs=None if params.logprobs is None else int(params.logprobs),
            speculative=params.speculative,
            num_prompt_logprobs=params.prompt_logprobs and int(params.prompt_logprobs),
            banned=self._banned(params),
            thinking_limit=self._thinking_limit(params, prompt),
            allowed=self._allowed(params),
            prediction=self._prediction(params, max_model_len),
            priority=int(params.priority),
        )

    def _seed(self, given: int | None) -> int:
        if given is None:
            return self._seeds.getrandbits(64)
        return secrets.randbits(64) if given == -1 else int(given) % 2**64

    def _banned(self, params: SamplingParams) -> list[list[int]]:
        """A word is spelt differently at the start of a line and after a space."""
        token_ids = set(self._token_ids("bad_words_token_ids", params.bad_words_token_ids or []))
        words = (space + word.strip() for word in params.bad_words or () for space in ("", " "))
        runs = [self._token_ids("bad_words", run) for run in map(self._spell, words) if run]
        return [[each] for each in token_ids] + runs

    def _grammar(self, params: SamplingParams, prompt: Prompt) -> Grammar | None:
        guided = params.guided_decoding
        definition = write_grammar(self._tokenizer, guided, prompt.answer)
        if not definition:
            return None
        if params.ignore_eos or not self._eos_token_ids:
            cause = "ignore_eos is set" if params.ignore_eos else "the model has none"
            raise InputError(f"guided output ends with an EOS token, but {cause}")
        return Grammar(definition, sorted(self._eos_token_ids))

    def _allowed(self, params: SamplingParams) -> bytes | None:
        if params.allowed_token_ids is None:
            return None
        mask = np.zeros(-(-self._prompts.vocab_size // 32) * 32, bool)  # in words, as a grammar's
        mask[self._token_ids("allowed_token_ids", params.allowed_token_ids)] = True
        usable = mask.copy()
        usable[[run[-1] for run in self._banned(params)]] = False
        if params.min_tokens:
            usable[[*self._eos_token_ids, *(params.stop_token_ids or ())]] = False
        if not usable.any():
            raise InputError("bad words or min_tokens rule out all of allowed_token_ids")
        return np.packbits(mask, bitorder="little").tobytes()

    def _prediction(self, params: SamplingParams, max_model_len: int) -> list[int]:
        if not params.prediction:
            return []
        check_unicode("prediction", params.prediction)
        text = params.prediction[: max_model_len * self._tokenizer.longest_token]
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        return self._token_ids("prediction", token_ids[:max_model_len])

    def _thinking_limit(self, params: SamplingParams, prompt: Prompt) -> ThinkingLimit | None:
        limit, template = params.reasoning_max_tokens, self._prompts.template
        if (limit := prompt.thinking_budget if limit is None else limit) is None:
            return None
        if not template.reasoning or not template.thought_token_ids:
            raise InputError("reasoning_max_tokens needs a model with <think> and </think> tokens")
        tail = self._tokenizer.decode(prompt.token_ids[-4:], skip_special_tokens=False)
        is_open = "begun" in (prompt.answer.thinking, template.reasoning.thinking_after(tail))
        return ThinkingLimit(*template.thought_token_ids, is_open, int(limit))


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
