"""vLLM's LLM class."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastdeploy_mtp.chat.answer_format import AnswerFormat
from fastdeploy_mtp.chat.conversation import Conversation
from fastdeploy_mtp.chat.tools import read_tool_use
from fastdeploy_mtp.client.engine import EngineClient
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder, Truncation
from fastdeploy_mtp.entrypoints import offline
from fastdeploy_mtp.entrypoints.foreign_options import engine_config
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.vllm.outputs import RequestOutput, join_choices
from fastdeploy_mtp.vllm.sampling_params import SamplingParams
from fastdeploy_mtp.vllm.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
# Options of a call that only the engine takes here
_ENGINE_OPTIONS = {
    "lora_request": "give the adapter as LLM(model=...)",
    "chat_template": "give it to LLM(chat_template=...)",
    "mm_processor_kwargs": "give them to LLM(mm_processor_kwargs=...)",
}


class LLM:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        # As in vLLM, a script gives the same answers each time, unless it passes seed=None.
        self._engine = EngineClient(engine_config({"model": model, "seed": 0, **options}, str))
        self._request_ids = itertools.count()

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine.prompts)

    def get_default_sampling_params(self) -> SamplingParams:
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens"
        values = {name: getattr(self._engine.sampling_defaults, name) for name in names}
        return SamplingParams(**{name: each for name, each in values.items() if each is not None})

    def reset_prefix_cache(self) -> bool:
        self._engine.connection.inspect(reset_caches=True)
        return True

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        _refuse(others)
        given = [
            {k: v for k, v in each.items() if v is not None} if isinstance(each, Mapping) else each
            for each in offline.list_prompts(prompts)
        ]
        return self._run(given, PromptBuilder.plain, sampling_params, priority, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",  # The template's own is always found.
        **others: Any,
    ) -> list[RequestOutput]:
        if others.get("chat_template") == self._engine.prompts.template.source:
            others.pop("chat_template", None)
        _refuse(others)
        options = Conversation(
            [],
            read_tool_use(tools, None),
            template_kwargs=chat_template_kwargs or {},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )

        def encode(builder: PromptBuilder, conversation: Conversation) -> Prompt:
            """vLLM leaves thoughts and tool calls in the text."""
            return dataclasses.replace(
                offline.encode_chat(builder, conversation), answer=AnswerFormat()
            )

        chats = offline.list_chats(messages, options)
        return self._run(chats, encode, sampling_params, None, use_tqdm)

    def _run(
        self,
        given: Sequence[Any],
        encode: Callable[[PromptBuilder, Any], Prompt],
        params: Params,
        priorities: Sequence[int] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        count = len(given)
        listed = offline.one_each(
            params or self.get_default_sampling_params(), count, "sampling_params"
        )
        if not all(isinstance(each, SamplingParams) for each in listed):
            raise InputError("sampling_params must come from fastdeploy_mtp.vllm too")
        pairs = zip(listed, offline.one_each(priorities or 0, count, "priorities"), strict=True)
        own = [each.translate(priority) for each, priority in pairs]
        builders = list(map(self._builder, listed))
        answers = offline.start(self._engine, lambda at: encode(builders[at], given[at]), own)
        results = offline.collect(answers, bool(use_tqdm))
        tokenizer = self._engine.prompts.tokenizer
        return [
            join_choices(str(next(self._request_ids)), list(choices), listed[index], tokenizer)
            for index, choices in itertools.groupby(results, lambda each: each.prompt_index)
        ]

    def _builder(self, params: SamplingParams) -> PromptBuilder:
        builder = self._engine.prompts
        if (length := params.truncate_prompt_tokens) is None:
            return builder
        fitting = builder.max_model_len - 1
        return builder.truncating(Truncation(fitting if length == -1 else length, "left"))


def _refuse(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            advice = f"; {_ENGINE_OPTIONS[name]}" if name in _ENGINE_OPTIONS else ""
            raise InputError(f"{name} is not supported{advice}")
