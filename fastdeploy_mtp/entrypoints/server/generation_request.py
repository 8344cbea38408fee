"""The fields that every API takes. Each API adds its own, and its own names for these."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder, Truncation
from fastdeploy_mtp.entrypoints.server.body import Body, List, Unsupported
from fastdeploy_mtp.entrypoints.server.output_formats import OutputFormat, StructuredOutputs
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.sampling_params import GuidedDecodingParams, SamplingParams

MAX_QUEUED_CHOICES = 4096  # and so in one request
MAX_VALUES_SENT = 4_000_000
MAX_LOGPROBS_HELD = 2_000_000
_NO_LIMIT = -1  # as llama.cpp and vLLM write it
_MASK_SIZE = 1000  # allowed_token_ids takes about the memory of this many prompt tokens.
_SAME_IN_SAMPLING_PARAMS = {
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "stop_token_ids"),
    *("speculative", "include_stop_str_in_output", "bad_words", "bad_words_token_ids"),
    *("allowed_token_ids", "skip_special_tokens", "priority"),
}
_ABSENT_IF_BLANK = ("grammar", "guided_grammar", "logit_bias")
_ALWAYS_OFF = (
    *("collect_metrics", "include_draft_logprobs", "temp_scaled_logprobs", "use_beam_search"),
    *("top_p_normalized_logprobs", "return_prompt_text", "return_token_offsets", "watermarking"),
    *("logits_processors", "logprob_token_ids", "prompt_embeds", "repetition_detection"),
    *("kv_transfer_params", "vllm_xargs", "moderation"),
)


def check_logprobs_held(count: int) -> None:
    if count > MAX_LOGPROBS_HELD:
        raise InputError(f"the reply would hold more than {MAX_LOGPROBS_HELD:,} logprobs at once")


class _TextPart(Body):
    type: Literal["text"] = "text"
    text: str


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | List[_TextPart]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class GenerationRequest(Body):
    ALIASES = {
        **dict.fromkeys(["max_output_tokens", "max_new_tokens"], "max_tokens"),
        **dict.fromkeys(["n_predict", "num_predict"], "max_tokens"),
        "min_new_tokens": "min_tokens",
        "stop_sequences": "stop",
        "repeat_penalty": "repetition_penalty",
        "thinking_token_budget": "reasoning_max_tokens",
        "grammar": "guided_grammar",
        "json_schema": "guided_json",
    }
    LABELS: ClassVar[Collection[str]] = (
        *("user", "metadata", "client_metadata", "safety_identifier", "session_id"),
        *("prompt_cache_key", "cache_control"),
    )
    HINTS = {
        **dict.fromkeys(["keep_alive", "prompt_cache_options", "models"], ()),
        "cache_prompt": [True],
        "prompt_cache_retention": ["in_memory"],
        "service_tier": ["auto", "default", "standard_only"],
        "spaces_between_special_tokens": [True, False],
        "store": [False],
        # Other servers' fields, which would otherwise be taken for misspellings of ours
        "reasoning_format": ["auto", "deepseek", "parsed"],
        "repetition_penalty_range": [0],
        "repetition_penalty_slope": [0],
        "return_tokens": [False],
    }
    UNSUPPORTED = {
        **dict.fromkeys(_ALWAYS_OFF, Unsupported(False, [], {})),
        "audio": Unsupported(),
        "best_of": Unsupported(1),
        "echo": Unsupported(False, advice="it is for /v1/completions"),
        "functions": Unsupported([], advice="use tools"),
        "function_call": Unsupported("none", "auto", advice="use tool_choice"),
        "length_penalty": Unsupported(1),
        "mm_processor_kwargs": Unsupported({}, advice="start with --mm-processor-kwargs"),
        "modalities": Unsupported(["text"]),
        "prompt_logprobs": Unsupported(advice="use echo with logprobs, on /v1/completions"),
        "suffix": Unsupported("", advice="write the model's fill-in tokens into the prompt"),
        "web_search_options": Unsupported(),
    }
    DEFAULT_MAX_TOKENS: ClassVar[int | None] = None

    model: str | None = None
    stream: bool = False
    cache_salt: str | None = None
    priority: int = 0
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
    max_completion_tokens: int | None = Field(None, ge=_NO_LIMIT)
    min_tokens: int = 0
    stop: str | List[str] | None = None
    stop_token_ids: List[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    bad_words: List[str] | None = None
    bad_words_token_ids: List[int] | None = None
    allowed_token_ids: List[int] | None = None
    reasoning_max_tokens: int | None = None
    speculative: bool = True
    prediction: Prediction | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=_NO_LIMIT)
    truncation_side: Literal["left", "right"] = "left"
    response_format: OutputFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None
    request_id: str | None = Field(None, max_length=256)

    @model_validator(mode="before")
    @classmethod
    def _read_leniently(cls, body: Any) -> Any:
        """Apps with a form send 40.0 from a slider, and a blank for each box that is not filled."""
        if not isinstance(body, dict):
            return body
        return {
            name: int(value) if _is_whole_float(value) else value
            for name, value in body.items()
            if name not in _ABSENT_IF_BLANK or value not in ("", [])
        }

    @property
    def may_have_grammar(self) -> bool:
        return any(self._output_formats()) or any(self._older_formats().values())

    def has_images(self) -> bool:
        return False

    @property
    def token_limit(self) -> int | None:
        if self.max_completion_tokens == 0:
            raise InputError("max_completion_tokens must be at least 1")
        if (limit := self.max_completion_tokens or self.max_tokens) is None:
            return self.DEFAULT_MAX_TOKENS and max(self.DEFAULT_MAX_TOKENS, self.min_tokens)
        return None if limit == _NO_LIMIT else limit

    def sampling_params(self) -> SamplingParams:
        try:
            logit_bias = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        except ValueError:
            raise InputError("the keys of logit_bias must be token ids") from None
        stops, thought_limit = self.stop or [], self.reasoning_max_tokens
        logprobs, prompt_logprobs = self._logprobs()
        return SamplingParams(
            **{name: getattr(self, name) for name in _SAME_IN_SAMPLING_PARAMS},
            stop=stops if isinstance(stops, str) else list(filter(None, stops)),
            logit_bias=logit_bias,
            max_tokens=self.token_limit,
            reasoning_max_tokens=None if thought_limit == _NO_LIMIT else thought_limit,
            prediction=self.prediction.text if self.prediction else None,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            guided_decoding=self._guided(),
        )

    def prompts(self, builder: PromptBuilder, ignored: IgnoredFields) -> list[Prompt]:
        if (length := self.truncate_prompt_tokens) is None:
            return self._prompts(builder, ignored)
        if not length:
            raise InputError("truncate_prompt_tokens must be above 0, or -1 for what fits")
        if length == _NO_LIMIT:
            length = builder.max_model_len - self._room(builder)
        return self._prompts(builder.truncating(Truncation(length, self.truncation_side)), ignored)

    def check_size(self, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        """The engine gets a copy of the prompt and the options for each choice."""
        lists = (self.logit_bias, self.stop_token_ids, self.bad_words_token_ids)
        # An entry takes the memory of about ten prompt tokens, and a character of a tenth.
        options = 10 * (sum(len(each or ()) for each in lists) + len("".join(self.bad_words or ())))
        calling = prompts[0].answer.calling
        schemas = [each.parameters for each in calling.use.allowed] if calling else None
        options += len(repr((params.guided_decoding, schemas))) // 10
        options += len(params.prediction or "") + _MASK_SIZE * bool(self.allowed_token_ids)
        prompt_tokens = self.n * sum(len(prompt.token_ids) for prompt in prompts)
        if prompt_tokens + self.n * len(prompts) * options > MAX_VALUES_SENT:
            raise InputError(
                "the request is too large: its prompts and options, times n, come to over "
                f"{MAX_VALUES_SENT:,} tokens. Send fewer prompts, or lower n"
            )
        if params.prompt_logprobs is not None:
            check_logprobs_held(prompt_tokens * (1 + params.prompt_logprobs))

    @abstractmethod
    def _prompts(self, builder: PromptBuilder, ignored: IgnoredFields) -> list[Prompt]: ...

    def _room(self, builder: PromptBuilder) -> int:
        """What a shortened prompt leaves for the answer. Agents ask for more than any context."""
        limit, context = self.token_limit, builder.max_model_len
        return max(1, context // 4) if limit is None or limit >= context else limit

    def _logprobs(self) -> tuple[int | None, int | None]:
        """How many to give for each token of the output, and of the prompt."""
        return None, None

    def _output_formats(self) -> list[OutputFormat | StructuredOutputs | None]:
        return [self.response_format, self.structured_outputs]

    def _older_formats(self) -> dict[str, Any]:
        kinds = ("json", "regex", "choice", "grammar")
        return {kind: getattr(self, f"guided_{kind}") for kind in kinds}

    def _guided(self) -> GuidedDecodingParams | None:
        older = self._older_formats().items()
        given = [
            GuidedDecodingParams(**{kind: value}) for kind, value in older if value is not None
        ]
        given += filter(None, (each.guided() for each in self._output_formats() if each))
        if len(given) > 1:
            raise InputError(
                "give only one of response_format, structured_outputs and the guided_ fields"
            )
        return given[0] if given else None


def _is_whole_float(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
