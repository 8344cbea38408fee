"""The offline interface."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from fastdeploy_mtp.chat.conversation import Conversation
from fastdeploy_mtp.chat.messages import Message
from fastdeploy_mtp.chat.tools import Tool, ToolChoice, read_tool_use
from fastdeploy_mtp.client.engine import EngineClient
from fastdeploy_mtp.client.kv_stats import KvCacheStats
from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder, PromptInput
from fastdeploy_mtp.entrypoints import offline
from fastdeploy_mtp.entrypoints.foreign_options import engine_config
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
        self._engine = EngineClient(engine_config({"model": model, **options}, str))

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Completes one prompt or a list. A prompt is text, token ids or a dict."""
        return offline.collect(self._start_prompts(prompts, sampling_params), use_tqdm)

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
        return offline.collect(self._start_chats(messages, options, sampling_params), use_tqdm)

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
        if options != Conversation([]) and not offline.is_chat(given):
            raise InputError(
                "chat_template_kwargs, tools and continue_final_message are only for chats"
            )
        if offline.is_chat(given):
            return self._start_chats(given, options, sampling_params).pieces
        return self._start_prompts(given, sampling_params).pieces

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

    def _start_prompts(self, given: Any, params: Params) -> offline.Answers:
        return self._start(offline.list_prompts(given), PromptBuilder.plain, params)

    def _start_chats(self, given: Any, options: Conversation, params: Params) -> offline.Answers:
        return self._start(offline.list_chats(given, options), offline.encode_chat, params)

    def _start(
        self, given: Sequence[Any], encode: Callable[[PromptBuilder, Any], Prompt], params: Params
    ) -> offline.Answers:
        params = SamplingParams() if params is None else params
        listed, builder = (
            offline.one_each(params, len(given), "sampling_params"),
            self._engine.prompts,
        )
        return offline.start(self._engine, lambda index: encode(builder, given[index]), listed)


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
