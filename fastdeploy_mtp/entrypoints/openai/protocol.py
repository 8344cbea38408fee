"""The request bodies of the OpenAI API. A field that is not here is refused by name."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.sampling_params import MAX_LOGPROBS, SamplingParams

# Clients send these unasked. At these values they change nothing; at others they are refused.
_HARMLESS: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
_SAME_IN_SAMPLING_PARAMS = {
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "stop", "stop_token_ids"),
    "speculative",
}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_means_absent(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value
            for name, value in body.items()
            if value is not None and value not in _HARMLESS.get(name, ())
        }


class StreamOptions(_Body):
    include_usage: bool = False


class GenerationRequest(_Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    cache_salt: str | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    speculative: bool = True

    def _sampling_params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        try:
            logit_bias = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        except ValueError:
            raise InputError("the keys of logit_bias must be token ids") from None
        return SamplingParams(
            **self.model_dump(include=_SAME_IN_SAMPLING_PARAMS),
            logit_bias=logit_bias,
            max_tokens=max_tokens,
            logprobs=logprobs,
        )


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def sampling_params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return self._sampling_params(limit, self.top_logprobs if self.logprobs else None)


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None
    attention_mask_offset: list[int] | None = None

    def sampling_params(self) -> SamplingParams:
        # OpenAI's default on this route.
        limit = max(16, self.min_tokens) if self.max_tokens is None else self.max_tokens
        return self._sampling_params(limit, self.logprobs)

    def prompts(self) -> list[dict[str, Any]]:
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return [
            {
                "prompt" if isinstance(each, str) else "prompt_token_ids": each,
                "attention_mask_offset": self.attention_mask_offset,
                "cache_salt": self.cache_salt,
            }
            for each in (given if is_batch else [given])
        ]
