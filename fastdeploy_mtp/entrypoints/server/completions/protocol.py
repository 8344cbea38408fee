"""The request bodies of OpenAI's chat and text completions, and of the tokenizer's routes."""

import itertools
from typing import Any, Literal

from pydantic import Field

from fastdeploy_mtp.chat.conversation import Turn
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields, refuse_near_miss
from fastdeploy_mtp.chat.messages import read_messages
from fastdeploy_mtp.chat.tools import ToolUse, read_tool_use
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder
from fastdeploy_mtp.entrypoints.server.body import Body, List, Unsupported
from fastdeploy_mtp.entrypoints.server.conversation_request import ConversationRequest
from fastdeploy_mtp.entrypoints.server.generation_request import (
    MAX_QUEUED_CHOICES,
    GenerationRequest,
)
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.sampling_params import MAX_LOGPROBS

_TOOL_KEYS = ("type", "function", "strict", "cache_control")
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_MOST_FUNCTION_KEYS = 8  # to compare, as each takes a while


class StreamOptions(Body):
    HINTS = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesOptions(Body):
    """What both kinds of completion can add to their replies."""

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_sources: bool = False


class _ChatFields(ConversationRequest):
    """The chat API's form of a conversation, which /tokenize takes too."""

    messages: List[dict[str, Any]] = []
    tools: List[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True

    def _turns(self, ignored: IgnoredFields) -> list[Turn]:
        return read_messages(self.messages, ignored)

    def _tool_use(self, ignored: IgnoredFields) -> ToolUse | None:
        use = read_tool_use(self.tools, self.tool_choice, self.parallel_tool_calls)
        for tool in self.tools or ():
            for key in (each for each in tool if each not in _TOOL_KEYS):
                ignored.add_unknown("tools.", key, _TOOL_KEYS)
            # The template shows a function's other keys to the model, so they are not ignored.
            if missing := [each for each in _FUNCTION_KEYS if each not in tool["function"]]:
                for key in itertools.islice(tool["function"], _MOST_FUNCTION_KEYS):
                    refuse_near_miss("tools.function.", key, missing)
        return use

    def _refuse_template_fields(self, reason: str) -> None:
        asked = {
            "tools": self.tools or self.tool_choice not in (None, "none", "auto"),
            "chat_template_kwargs": self.chat_template_kwargs,
            "documents": self.documents,
            "add_generation_prompt": self.add_generation_prompt is False,
            "continue_final_message": self.continue_final_message,
            "a reasoning option": self._reasoning().wants_thought is not None,
        }
        for name in filter(asked.get, asked):
            raise InputError(f"{name} {reason}")


class ChatRequest(_ChatFields, ChoicesOptions):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    prompt_token_ids: List[int] | None = None
    disable_chat_template: bool = False
    add_special_tokens: Literal[False] = False  # The template writes them.

    def _logprobs(self) -> tuple[int | None, int | None]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None, None

    def _prompts(self, builder: PromptBuilder, ignored: IgnoredFields) -> list[Prompt]:
        if self.prompt_token_ids is None and not self.disable_chat_template:
            return super()._prompts(builder, ignored)
        self._refuse_template_fields("needs the chat template")
        salt = {"cache_salt": self.cache_salt}
        if self.prompt_token_ids is not None:
            return [builder.plain({"prompt_token_ids": self.prompt_token_ids, **salt})]
        if len(self.messages) != 1:
            raise InputError("with disable_chat_template, messages must hold one message")
        if (turn := self._turns(ignored)[0]).images:
            raise InputError(
                f"a content part of type {turn.images[0].kind!r} needs the chat template"
            )
        return [builder.plain({"prompt": turn.text, **salt})]


class CompletionRequest(GenerationRequest, ChoicesOptions):
    LABELS = ("parallel_tool_calls",)
    UNSUPPORTED = {
        "tools": Unsupported([], advice="use /v1/chat/completions"),
        "tool_choice": Unsupported("none", "auto", advice="use /v1/chat/completions"),
    }
    DEFAULT_MAX_TOKENS = 16  # OpenAI's, on this route

    prompt: str | List[int] | List[str] | List[List[int]] | None = None
    prompt_token_ids: List[int] | List[List[int]] | None = None
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: int | None = None
    attention_mask_offset: List[int] | None = None

    def _logprobs(self) -> tuple[int | None, int | None]:
        is_scored = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        return self.logprobs, self.logprobs or 0 if is_scored else None

    def _prompts(self, builder: PromptBuilder, ignored: IgnoredFields) -> list[Prompt]:
        given: Any = self.prompt if self.prompt_token_ids is None else self.prompt_token_ids
        if given is None:
            raise InputError("prompt is required")
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        if is_batch and len(given) * self.n > MAX_QUEUED_CHOICES:
            raise InputError(f"the prompts times n may be at most {MAX_QUEUED_CHOICES}")
        shared = {
            "attention_mask_offset": self.attention_mask_offset,
            "cache_salt": self.cache_salt,
        }
        return [
            builder.plain(
                {"prompt" if isinstance(each, str) else "prompt_token_ids": each} | shared,
                self.add_special_tokens,
            )
            for each in (given if is_batch else [given])
        ]


class TokenizeRequest(_ChatFields):
    ALIASES = {"content": "prompt", "add_special": "add_special_tokens"}  # llama.cpp's
    UNSUPPORTED = dict.fromkeys(["return_token_strs", "with_pieces"], Unsupported(False))

    prompt: str | None = None
    add_special_tokens: bool | None = None

    def token_ids(self, builder: PromptBuilder, ignored: IgnoredFields) -> list[int]:
        if (self.prompt is None) == (not self.messages):
            raise InputError("give either prompt or messages")
        if self.prompt is None:
            if self.add_special_tokens:
                raise InputError("add_special_tokens is only for a prompt")
            return self.prompts(builder, ignored)[0].token_ids
        self._refuse_template_fields("is only for messages")
        if self.truncate_prompt_tokens is not None:
            raise InputError("truncate_prompt_tokens is only for messages")
        builder.check_length(self.prompt)
        adds_special = self.add_special_tokens is not False
        return builder.tokenizer.encode(self.prompt, add_special_tokens=adds_special)


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: List[int]
