"""The offline interface."""

import contextlib
import dataclasses
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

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
from fastdeploy_mtp.media.limits import MAX_BYTES_HELD
from fastdeploy_mtp.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Chats = Sequence[Message] | Sequence[Sequence[Message]]
Prompts = PromptInput | Sequence[PromptInput]


class _Answers(NamedTuple):
    pieces: Generator[RequestOutput, None, None]
    num_choices: int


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
        encoded = self._prompts(prompts)
        return _collect(self._start(encoded, len(encoded), sampling_params), use_tqdm)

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
        return _collect(self._start(*self._chats(messages, options), sampling_params), use_tqdm)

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
        if _is_chat(given):
            return self._start(*self._chats(given, options), sampling_params).pieces
        encoded = self._prompts(given)
        return self._start(encoded, len(encoded), sampling_params).pieces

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

    def _chats(self, given: Any, options: Conversation) -> tuple[Iterator[Prompt], int]:
        """The prompts, which are made as they are taken, and their number."""
        is_batch = isinstance(given, list | tuple) and not (given and isinstance(given[0], Mapping))
        chats = [read_messages(each) for each in (given if is_batch else [given])]
        return (self._chat(dataclasses.replace(options, turns=each)) for each in chats), len(chats)

    def _chat(self, conversation: Conversation) -> Prompt:
        prompt = self._engine.prompts.chat(conversation)
        for kind in prompt.left_out:
            IgnoredFields().add(f"messages.{kind}")
        return prompt

    def _start(self, prompts: Iterable[Prompt], count: int, params: Params) -> _Answers:
        """All prompts are checked before any runs, unless their images are too many to hold."""
        if not isinstance(params, Sequence):
            params = [SamplingParams() if params is None else params] * count
        if len(params) != count:
            raise InputError(f"{count} prompts came with {len(params)} sampling_params")
        generations = (
            self._engine.prepare(group, params[first : first + len(group)], first)
            for first, group in _in_groups(prompts)
        )
        pieces = _one_after_another(next(generations), generations)
        return _Answers(pieces, sum(each.n for each in params))


def _in_groups(prompts: Iterable[Prompt]) -> Iterator[tuple[int, list[Prompt]]]:
    """Each with the index of its first prompt."""
    group: list[Prompt] = []
    first = held = 0
    for index, prompt in enumerate(prompts):
        if held >= MAX_BYTES_HELD:
            yield first, group
            group, first, held = [], index, 0
        group.append(prompt)
        held += prompt.image_bytes
    yield first, group


def _one_after_another(
    current: Generation | None, later: Iterator[Generation]
) -> Generator[RequestOutput, None, None]:
    while current:
        yield from current.stream()
        current = next(later, None)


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


def _collect(answers: _Answers, use_tqdm: bool) -> list[RequestOutput]:
    collector = Collector()
    bar = tqdm(total=answers.num_choices, unit="answer", miniters=0, disable=not use_tqdm)
    with bar, contextlib.closing(answers.pieces) as pieces:
        num_tokens = 0
        for piece in pieces:
            num_tokens += len(piece.outputs.token_ids)
            bar.set_postfix_str(f"{num_tokens:,} tokens", refresh=False)
            bar.update(int(piece.finished))
            collector.add(piece)
    return collector.results()
