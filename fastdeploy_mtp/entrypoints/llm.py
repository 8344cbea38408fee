"""The offline interface."""

import contextlib
import dataclasses
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from tqdm import tqdm

from fastdeploy_mtp.chat.conversation import Conversation
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.chat.messages import Message, read_messages
from fastdeploy_mtp.chat.tools import Tool, ToolChoice, read_tool_use
from fastdeploy_mtp.client.engine import EngineClient, Generation
from fastdeploy_mtp.client.kv_stats import KvCacheStats
from fastdeploy_mtp.client.outputs import Collector, RequestOutput
from fastdeploy_mtp.client.prompts import Prompt, PromptInput
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Chats = Sequence[Message] | Sequence[Sequence[Message]]
Prompts = PromptInput | Sequence[PromptInput]


class LLM:
    """A model served by its own engine process. Threads may share one, and are batched together.

    The options are the command line's flags, with underscores; docs/options.md lists them.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = EngineClient(EngineConfig.from_options({"model": model, **options}))

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Completes one prompt or a list. A prompt is text, token ids or a dict."""
        return _collect(self._prepare(self._prompts(prompts), sampling_params), use_tqdm)

    def chat(
        self,
        messages: Chats,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them."""
        options = _chat_options(chat_template_kwargs, tools, tool_choice, continue_final_message)
        return _collect(self._prepare(self._chats(messages, options), sampling_params), use_tqdm)

    def stream(
        self,
        prompts: Prompts | Chats,
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        continue_final_message: bool = False,
    ) -> Generator[RequestOutput, None, None]:
        """Yields each step's new text for prompts or conversations. Closing it aborts them."""
        given: Any = prompts
        options = _chat_options(chat_template_kwargs, tools, tool_choice, continue_final_message)
        if options != Conversation([]) and not _is_chat(given):
            raise InputError(
                "chat_template_kwargs, tools and continue_final_message are only for chats"
            )
        encoded = self._chats(given, options) if _is_chat(given) else self._prompts(given)
        return self._prepare(encoded, sampling_params).stream()

    def reset_caches(self) -> None:
        """Forgets all cached prefixes, and the outputs kept for suffix drafts."""
        self._engine.connection.inspect(reset_caches=True)

    def kv_cache_stats(self) -> KvCacheStats:
        """The KV pool's size, and how many values an 8-bit cache has clipped."""
        self._engine.connection.check_healthy()
        return self._engine.kv_cache_stats()

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompts(self, given: Any) -> list[Prompt]:
        if _is_chat(given):
            raise InputError("these prompts are chat messages; pass them to chat()")
        given = list(given) if isinstance(given, Iterator) else given
        given = given.tolist() if isinstance(given, np.ndarray) else given
        is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
        is_batch = is_list and not (given and isinstance(given[0], Integral))
        return [self._engine.prompts.plain(each) for each in (given if is_batch else [given])]

    def _chats(self, given: Any, options: Conversation) -> list[Prompt]:
        is_batch = isinstance(given, list | tuple) and not (given and isinstance(given[0], Mapping))
        prompts = [
            self._engine.prompts.chat(dataclasses.replace(options, turns=read_messages(each)))
            for each in (given if is_batch else [given])
        ]
        for kind in {kind for prompt in prompts for kind in prompt.left_out}:
            IgnoredFields().add(f"messages.{kind}")
        return prompts

    def _prepare(self, prompts: list[Prompt], params: Params) -> Generation:
        if not isinstance(params, Sequence):
            params = [SamplingParams() if params is None else params] * len(prompts)
        if len(params) != len(prompts):
            raise InputError(f"{len(prompts)} prompts came with {len(params)} sampling_params")
        return self._engine.prepare(prompts, params)


def _chat_options(
    template_kwargs: Mapping[str, Any] | None,
    tools: Sequence[Tool] | None,
    tool_choice: ToolChoice,
    is_continued: bool,
) -> Conversation:
    """All but the turns, which differ within a batch."""
    return Conversation(
        [],
        read_tool_use(tools, tool_choice),
        template_kwargs=template_kwargs or {},
        continue_final_message=is_continued,
    )


def _is_chat(given: object) -> bool:
    while isinstance(given, list | tuple) and given:
        given = given[0]
    return isinstance(given, Mapping) and "role" in given


def _collect(generation: Generation, use_tqdm: bool) -> list[RequestOutput]:
    collector = Collector()
    bar = tqdm(total=generation.num_choices, unit="answer", miniters=0, disable=not use_tqdm)
    with bar, contextlib.closing(generation.stream()) as pieces:
        num_tokens = 0
        for piece in pieces:
            num_tokens += len(piece.outputs.token_ids)
            bar.set_postfix_str(f"{num_tokens:,} tokens", refresh=False)
            bar.update(int(piece.finished))
            collector.add(piece)
    return collector.results()
