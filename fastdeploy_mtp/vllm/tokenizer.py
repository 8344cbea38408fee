"""What scripts use of the transformers tokenizer that vLLM's get_tokenizer() gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastdeploy_mtp.chat.conversation import Conversation
from fastdeploy_mtp.chat.messages import read_messages
from fastdeploy_mtp.chat.tools import read_tool_use
from fastdeploy_mtp.client.prompts import PromptBuilder
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.tokenizer.settings import named_tokens, read_tokenizer_settings


class Encoding(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class Tokenizer:
    def __init__(self, prompts: PromptBuilder) -> None:
        self._tokenizer, self._template = prompts.tokenizer, prompts.template
        self.chat_template = prompts.template.source
        self.model_max_length, self.vocab_size = prompts.max_model_len, prompts.tokenizer.size
        self.all_special_ids = sorted(prompts.tokenizer.special_ids.values())
        named = named_tokens(read_tokenizer_settings(prompts.tokenizer.folder))
        tokens = [named.get(f"{kind}_token") for kind in ("bos", "eos", "pad", "unk")]
        self.bos_token, self.eos_token, self.pad_token, self.unk_token = tokens
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = (
            self._tokenizer.token_id(each) if each else None for each in tokens
        )

    def __len__(self) -> int:
        return self._tokenizer.size

    def __call__(self, text: str | Sequence[str], **options: Any) -> Encoding:
        if isinstance(text, str):
            return Encoding(
                input_ids=(ids := self.encode(text, **options)), attention_mask=[1] * len(ids)
            )
        lists = [self.encode(each, **options) for each in text]
        return Encoding(input_ids=lists, attention_mask=[[1] * len(each) for each in lists])

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        truncation: bool = False,
        max_length: int | None = None,
        **others: Any,
    ) -> list[int]:
        _refuse(others)
        token_ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return token_ids[: max_length or self.model_max_length] if truncation else token_ids

    def tokenize(self, text: str) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False))

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **others: Any) -> str:
        _refuse(others)
        listed = np.atleast_1d(token_ids).tolist()
        return self._tokenizer.decode(listed, skip_special_tokens=skip_special_tokens)

    def batch_decode(self, sequences: Sequence[Any], **options: Any) -> list[str]:
        return [self.decode(each, **options) for each in sequences]

    def get_vocab(self) -> dict[str, int]:
        return {name: at for at in range(len(self)) if (name := self._tokenizer.token_name(at))}

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        return self.unk_token_id if (found := self._tokenizer.token_id(tokens)) is None else found

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        name = self._tokenizer.token_name
        return name(ids) if isinstance(ids, int) else list(map(name, ids))

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **template_kwargs: Any,
    ) -> Any:
        """Text or token ids, for one conversation or for each in a list."""
        others = "return_tensors", "return_dict", "padding", "truncation", "chat_template"
        _refuse({name: template_kwargs.pop(name, None) for name in others})

        def render(messages: Sequence[Any]) -> str | list[int]:
            chat = self._template.encode(
                Conversation(
                    read_messages(messages),
                    read_tool_use(tools, None),
                    template_kwargs=template_kwargs,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                )
            )
            return chat.token_ids if tokenize else chat.text

        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        return list(map(render, conversation)) if is_batch else render(conversation)


def _refuse(options: Mapping[str, Any]) -> None:
    """Unless they ask for nothing."""
    for name in filter(options.get, options):
        raise InputError(f"this tokenizer does not take {name}; use transformers' own for that")
