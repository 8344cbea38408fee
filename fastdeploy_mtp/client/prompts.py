"""Checks prompts and chats, and turns them into token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from fastdeploy_mtp.chat.messages import Message
from fastdeploy_mtp.chat.reasoning import CLOSE_THOUGHT, Thinking, thinking_after
from fastdeploy_mtp.chat.template import ChatTemplate
from fastdeploy_mtp.chat.tools import OPEN_CALL, Tool, ToolChoice, ToolUse, read_tool_use
from fastdeploy_mtp.config import EngineConfig, refuse_unknown
from fastdeploy_mtp.engine.request import allowed_cuts
from fastdeploy_mtp.errors import InputError, PromptTooLongError
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.sampling_params import check_number
from fastdeploy_mtp.text.tokenizer import Tokenizer, check_unicode

PromptInput = str | Sequence[int] | Mapping[str, Any]
_PROMPT_KEYS = ["prompt", "prompt_token_ids", "attention_mask_offset", "cache_salt"]
_SHORT_TEXT = 10_000


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: list[int]
    attention_mask_offset: list[int] | None = None
    cache_salt: str = ""
    thinking: Thinking | None = None
    tools: ToolUse | None = None


@dataclass(frozen=True)
class ChatOptions:
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] | None = None
    cache_salt: str | None = None


class PromptBuilder:
    def __init__(self, folder: Path, model: ModelConfig, config: EngineConfig) -> None:
        self.tokenizer = tokenizer = Tokenizer(folder)
        form = config.tool_call_parser
        self.template = template = ChatTemplate(folder, tokenizer, config.chat_template, form)
        if config.chat_template is not None:
            _ = template.compiled  # A broken one stops the start.
        if form == "hermes" and not template.knows_tools:
            raise InputError("tool_call_parser hermes needs a chat template that lists the tools")
        source = template.source or ""
        is_hermes = OPEN_CALL in source and '"name"' in source.replace("\\", "")
        self._can_call = template.spells_out_tools or is_hermes or form == "hermes"
        self._thinks = config.reasoning_parser not in (None, "none")
        if config.reasoning_parser == "auto":
            self._thinks = CLOSE_THOUGHT in source or tokenizer.added_id(CLOSE_THOUGHT) is not None
        self._vocab_size = model.vocab_size
        self._context = config.max_model_len or model.max_position_embeddings
        self._max_step_rows = config.max_num_batched_tokens

    def chat(self, messages: Sequence[Message], options: ChatOptions) -> Prompt:
        is_listed = self.template.spells_out_tools
        tools = read_tool_use(
            options.tools, options.tool_choice, options.parallel_tool_calls, is_listed
        )
        if tools and not self._can_call:
            raise InputError(
                "tools are not supported in the form of this model's chat template; "
                "--tool-call-parser smollm2 describes them in the system message instead"
            )
        shown = options.tools if tools else None
        text, token_ids = self.template.encode(
            messages, shown, options.template_kwargs, self.check_length
        )
        prompt = self.plain({"prompt_token_ids": token_ids, "cache_salt": options.cache_salt})
        thinking = thinking_after(text) if self._thinks else None
        return replace(prompt, text=text, thinking=thinking, tools=tools)

    def plain(self, given: PromptInput, add_special_tokens: bool = True) -> Prompt:
        if not isinstance(given, Mapping):
            given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
        refuse_unknown("prompt key", given, _PROMPT_KEYS)
        text, token_ids = given.get("prompt"), given.get("prompt_token_ids")
        if (text is None) == (token_ids is None) or not isinstance(text, str | None):
            raise InputError('a prompt needs either "prompt" text or "prompt_token_ids"')
        if text is not None:
            self.check_length(text)
            token_ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if not (token_ids := self.token_ids("prompt", token_ids)):
            raise InputError("the prompt is empty")
        salt = given.get("cache_salt") or ""
        if not isinstance(salt, str):
            raise InputError("cache_salt must be a string")
        check_unicode("cache_salt", salt)
        offsets = self._mask_offsets(given.get("attention_mask_offset"), len(token_ids))
        return Prompt(text, token_ids, offsets, salt)

    def token_ids(self, name: str, values: object) -> list[int]:
        return _integers(f"a token id in {name}", values, self._vocab_size - 1)

    def check_length(self, text: str) -> None:
        """Spares the tokenizer a text that cannot fit."""
        if len(text) > _SHORT_TEXT and len(text) > self._context * self.tokenizer.longest_token:
            raise PromptTooLongError(
                f"the prompt has {len(text):,} characters, far beyond the model's maximum context "
                f"length (max_model_len {self._context})"
            )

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


def _integers(name: str, values: object, most: int) -> list[int]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise InputError(f"{name} must come in a list of integers, not {type(values).__name__}")
    for value in values:
        if type(value) is not int or not 0 <= value <= most:
            check_number(name, value, Integral, 0, most)
    return list(map(int, values))
