"""Measures what a head gains on held-out prompts, against the drafts that the model had before."""

import gc
import itertools
import time
from collections.abc import Iterable
from typing import NamedTuple

from tqdm import tqdm

from fastdeploy_mtp.chat.messages import Message
from fastdeploy_mtp.client.prompts import Prompt
from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.in_process import InProcessEngine
from fastdeploy_mtp.ipc.messages import Request
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.self_chat.generator import SelfChat

_MOST_PROMPTS, _ANSWER_TOKENS, _PLAIN_TOKENS = 24, 96, 16


class SpeedUps(NamedTuple):
    """Each is over plain decoding, for one stream."""

    before: float
    with_head: float
    num_prompts: int


def measure_speed_ups(
    config: EngineConfig,
    chats: list[list[Message]] | None,
    held_out: list[list[int]],
    head: str,
    seconds: float,
) -> SpeedUps:
    """`held_out` has the prompts that the model wrote, and counts only without a file's `chats`.

    Two engines may not fit at once. So each takes turns with its own plain decoding, which cancels
    the machine's drift.
    """

    def speed_up(head: str | None, most_prompts: int, seconds: float) -> tuple[float, int]:
        gc.collect()  # The last model's weights are held by cycles.
        drafts = SpeculativeConfig(model=head)
        chat = SelfChat(
            config, ModelFiles(config), chats, 0, for_training=False, speculative=drafts
        )
        prompts = chat.held_out_prompts() if chats else (Prompt(None, each) for each in held_out)
        return _speed_up(chat, itertools.islice(prompts, most_prompts), seconds)

    before, count = speed_up(None, _MOST_PROMPTS, seconds / 2)
    return SpeedUps(before, speed_up(head, count, float("inf"))[0], count)


def _speed_up(chat: SelfChat, prompts: Iterable[Prompt], seconds: float) -> tuple[float, int]:
    deadline, count = time.monotonic() + seconds, 0
    as_plain = drafting = 0.0
    for prompt in tqdm(prompts, "measuring", unit=" prompts", mininterval=1):
        tokens, whole = _decode(chat.engine, chat.greedy_request(prompt, _ANSWER_TOKENS))
        (plain := chat.greedy_request(prompt, _PLAIN_TOKENS)).sampling.speculative = False
        # A head would keep its cache up to date even then.
        drafter, chat.runner.drafter = chat.runner.drafter, None
        plain_tokens, plain_seconds = _decode(chat.engine, plain)
        chat.runner.drafter = drafter
        as_plain, drafting = as_plain + tokens * plain_seconds / plain_tokens, drafting + whole
        count += 1
        if time.monotonic() > deadline:
            break
    return as_plain / drafting, count


def _decode(engine: InProcessEngine, request: Request) -> tuple[int, float]:
    """The tokens after the first, and their seconds."""
    engine.add(request)
    while not engine.step():
        pass
    tokens, started = 0, time.perf_counter()
    while engine.has_work:
        tokens += sum(len(delta.token_ids) for delta in engine.step())
    return tokens, time.perf_counter() - started
