"""Runs a list of prompts or chats, for both of the LLM classes."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from fastdeploy_mtp.chat.conversation import Conversation
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.chat.messages import read_messages
from fastdeploy_mtp.client.engine import EngineClient, Generation
from fastdeploy_mtp.client.outputs import Collector, RequestOutput
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder
from fastdeploy_mtp.errors import InputError, naming_prompt
from fastdeploy_mtp.media.limits import MAX_BYTES_HELD
from fastdeploy_mtp.sampling_params import SamplingParams


class Answers(NamedTuple):
    pieces: Generator[RequestOutput, None, None]
    num_choices: int


def list_prompts(given: Any) -> Sequence[Any]:
    if is_chat(given):
        raise InputError("these prompts are chat messages; pass them to chat()")
    given = list(given) if isinstance(given, Iterator) else given
    given = given.tolist() if isinstance(given, np.ndarray) else given
    is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    return given if is_list and not (given and isinstance(given[0], Integral)) else [given]


def list_chats(given: Any, options: Conversation) -> list[Conversation]:
    """`options` has all but the turns."""
    is_batch = isinstance(given, list | tuple) and not (given and isinstance(given[0], Mapping))
    chats, listed = [], given if is_batch else [given]
    for index, messages in enumerate(listed):
        with naming_prompt(index, len(listed)):
            chats.append(dataclasses.replace(options, turns=read_messages(messages)))
    return chats


def encode_chat(builder: PromptBuilder, conversation: Conversation) -> Prompt:
    prompt = builder.chat(conversation)
    for kind in prompt.left_out:
        IgnoredFields().add(f"messages.{kind}")
    return prompt


def one_each(given: Any, count: int, name: str) -> Sequence[Any]:
    """Takes one value for all prompts, or a list."""
    listed = given if isinstance(given, Sequence) else [given] * count
    if len(listed) != count:
        raise InputError(f"{count} prompts came with {len(listed)} {name}")
    return listed


def start(
    engine: EngineClient, encode: Callable[[int], Prompt], params: Sequence[SamplingParams]
) -> Answers:
    """All prompts are checked before any runs, unless their images are too many to hold."""

    def prompt_at(index: int) -> Prompt:
        with naming_prompt(index, len(params)):
            return encode(index)

    generations = (
        engine.prepare(group, params[first : first + len(group)], first, len(params))
        for first, group in _in_groups(map(prompt_at, range(len(params))))
    )
    pieces = _one_after_another(next(generations), generations)
    return Answers(pieces, sum(each.n for each in params))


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


def is_chat(given: object) -> bool:
    while isinstance(given, list | tuple) and given:
        given = given[0]
    return isinstance(given, Mapping) and "role" in given


def collect(answers: Answers, use_tqdm: bool) -> list[RequestOutput]:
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
