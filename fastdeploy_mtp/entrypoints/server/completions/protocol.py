"""The request bodies of the OpenAI API. A field that is not here is refused by name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from fastdeploy_mtp.chat.messages import normalize
from fastdeploy_mtp.client.prompts import ChatOptions, Prompt, PromptBuilder
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.sampling_params import MAX_LOGPROBS, GuidedDecodingParams, SamplingParams

MAX_QUEUED_CHOICES = 4096  # and so in one request
MAX_VALUES_SENT = 4_000_000
MAX_LOGPROBS_HELD = 2_000_000

# Clients send these unasked. At these values they change nothing; at others they are refused.
_HARMLESS: dict[str, list[Any]] = {
    "best_of": [1],
    "cache_prompt": [True],
    "collect_metrics": [False],
    "continue_final_message": [False],
    "echo": [False],
    "functions": [[]],
    "include_draft_logprobs": [False],
    "include_obfuscation": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "parallel_tool_calls": [True, False],
    "priority": [0],
    "service_tier": ["auto", "default"],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "temp_scaled_logprobs": [False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_p_normalized_logprobs": [False],
    "use_beam_search": [False],
}
_SAME_IN_SAMPLING_PARAMS = {
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "stop_token_ids"),
    *("speculative", "include_stop_str_in_output", "bad_words", "bad_words_token_ids"),
    "reasoning_max_tokens",
}
_Item = TypeVar("_Item")
# Otherwise a long list of the wrong type would cost an error for each item.
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Prompts = str | _List[int] | _List[str] | _List[_List[int]]


def check_logprobs_held(count: int) -> None:
    if count > MAX_LOGPROBS_HELD:
        raise InputError(f"the reply would hold more than {MAX_LOGPROBS_HELD:,} logprobs at once")


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_means_absent(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        known = cls.model_fields
        return {
            name: value
            for name, value in body.items()
            if value is not None and (name in known or value not in _HARMLESS.get(name, ()))
        }


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(_Body):
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(validation_alias="schema")
    strict: bool = True

    def with_strictness(self) -> dict[str, Any]:
        lenient = {"x-guidance": {"lenient": True, "coerce_one_of": True}}
        return self.json_schema if self.strict else lenient | self.json_schema


class ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class GenerationRequest(_Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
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
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = 0
    stop: str | _List[str] | None = None
    stop_token_ids: _List[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    bad_words: _List[str] | None = None
    bad_words_token_ids: _List[int] | None = None
    reasoning_max_tokens: int | None = None
    speculative: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: _List[str] | None = None
    guided_grammar: str | None = None
    return_token_ids: bool = False
    return_sources: bool = False
    request_id: str | None = Field(None, max_length=256)
    # Labels, which ask for nothing
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] = {}

    @property
    def may_have_grammar(self) -> bool:
        return self._guided() is not None

    def check_size(self, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        """The engine gets a copy of the prompt and the options for each choice."""
        lists = (self.logit_bias, self.stop_token_ids, self.bad_words_token_ids)
        # An entry takes the memory of about ten prompt tokens, and a character of a tenth.
        options = 10 * (sum(len(each or ()) for each in lists) + len("".join(self.bad_words or ())))
        options += len(repr((params.guided_decoding, prompts[0].tools))) // 10
        prompt_tokens = self.n * sum(len(prompt.token_ids) for prompt in prompts)
        if prompt_tokens + self.n * len(prompts) * options > MAX_VALUES_SENT:
            raise InputError(
                "the request is too large: its prompts and options, times n, come to over "
                f"{MAX_VALUES_SENT:,} tokens. Send fewer prompts, or lower n"
            )
        if params.prompt_logprobs is not None:
            check_logprobs_held(prompt_tokens * (1 + params.prompt_logprobs))

    @property
    def _salt(self) -> dict[str, str | None]:
        return {"cache_salt": self.cache_salt}

    def _sampling_params(
        self, default_limit: int | None, logprobs: int | None, prompt_logprobs: int | None = None
    ) -> SamplingParams:
        try:
            logit_bias = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        except ValueError:
            raise InputError("the keys of logit_bias must be token ids") from None
        limit = self.max_completion_tokens or self.max_tokens
        return SamplingParams(
            **{name: getattr(self, name) for name in _SAME_IN_SAMPLING_PARAMS},
            stop=self.stop or None,
            logit_bias=logit_bias,
            max_tokens=default_limit if limit is None else limit,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            guided_decoding=self._guided(),
        )

    def _guided(self) -> GuidedDecodingParams | None:
        kinds = ("json", "regex", "choice", "grammar")
        given = [(kind, getattr(self, f"guided_{kind}")) for kind in kinds]
        given = [(kind, value) for kind, value in given if value is not None]
        kind, described = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != bool(described):
            raise InputError("response_format has a json_schema if, and only if, that is its type")
        if kind != "text":
            given.append(
                ("json", described.with_strictness()) if described else ("json_object", True)
            )
        if len(given) > 1:
            raise InputError("give only one of response_format and the guided_ fields")
        return GuidedDecodingParams(**dict(given)) if given else None


class _Chat(_Body):
    messages: _List[dict[str, Any]] = []
    tools: _List[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True

    def _chat_options(self) -> ChatOptions:
        extra = {"add_generation_prompt": self.add_generation_prompt, **self.chat_template_kwargs}
        return ChatOptions(self.tools, template_kwargs=extra)


class ChatRequest(GenerationRequest, _Chat):
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    prompt_token_ids: _List[int] | None = None
    disable_chat_template: bool = False
    add_special_tokens: Literal[False] = False  # The template writes them.

    @property
    def may_have_grammar(self) -> bool:
        return bool(self.tools) or super().may_have_grammar

    def sampling_params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        return self._sampling_params(None, self.top_logprobs if self.logprobs else None)

    def prompts(self, builder: PromptBuilder) -> list[Prompt]:
        if self.prompt_token_ids is None and not self.disable_chat_template:
            options = replace(
                self._chat_options(),
                tool_choice=self.tool_choice,
                parallel_tool_calls=self.parallel_tool_calls,
                cache_salt=self.cache_salt,
            )
            return [builder.chat(self.messages, options)]
        if (
            self.tools
            or self.chat_template_kwargs
            or self.tool_choice not in (None, "none", "auto")
        ):
            raise InputError("tools and chat_template_kwargs need the chat template")
        if not self.add_generation_prompt:
            raise InputError("add_generation_prompt needs the chat template")
        if self.prompt_token_ids is not None:
            return [builder.plain({"prompt_token_ids": self.prompt_token_ids, **self._salt})]
        if len(self.messages) != 1:
            raise InputError("with disable_chat_template, messages must hold one message")
        return [
            builder.plain({"prompt": normalize(self.messages, True)[0]["content"], **self._salt})
        ]


class CompletionRequest(GenerationRequest):
    prompt: _Prompts | None = None
    prompt_token_ids: _List[int] | _List[_List[int]] | None = None
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: int | None = None
    attention_mask_offset: _List[int] | None = None

    def sampling_params(self) -> SamplingParams:
        is_scored = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        default_limit = max(16, self.min_tokens)  # OpenAI's, on this route
        return self._sampling_params(
            default_limit, self.logprobs, self.logprobs or 0 if is_scored else None
        )

    def prompts(self, builder: PromptBuilder) -> list[Prompt]:
        given: Any = self.prompt if self.prompt_token_ids is None else self.prompt_token_ids
        if given is None:
            raise InputError("prompt is required")
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        if is_batch and len(given) * self.n > MAX_QUEUED_CHOICES:
            raise InputError(f"the prompts times n may be at most {MAX_QUEUED_CHOICES}")
        shared = {"attention_mask_offset": self.attention_mask_offset, **self._salt}
        return [
            builder.plain(
                {"prompt" if isinstance(each, str) else "prompt_token_ids": each} | shared,
                self.add_special_tokens,
            )
            for each in (given if is_batch else [given])
        ]


class TokenizeRequest(_Chat):
    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool | None = None

    def token_ids(self, builder: PromptBuilder) -> list[int]:
        if (self.prompt is None) == (not self.messages):
            raise InputError("give either prompt or messages")
        if self.prompt is None:
            if self.add_special_tokens:
                raise InputError("add_special_tokens is only for a prompt")
            return builder.chat(self.messages, self._chat_options()).token_ids
        if self.tools or self.chat_template_kwargs:
            raise InputError("tools and chat_template_kwargs are only for messages")
        builder.check_length(self.prompt)
        adds_special = self.add_special_tokens is not False
        return builder.tokenizer.encode(self.prompt, add_special_tokens=adds_special)


class DetokenizeRequest(_Body):
    model: str | None = None
    tokens: _List[int]
