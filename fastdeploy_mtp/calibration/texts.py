"""The texts that scales are fitted to and judged on."""

import dataclasses
import random
import statistics
from collections import defaultdict
from typing import NamedTuple

from tqdm import tqdm

from fastdeploy_mtp.chat.messages import Message
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.self_chat.generator import SelfChat

Text = list[int]

_TOKENS = 8000
_HELD_OUT_SHARE = 0.27
_LONG_TEXT_TOKENS = 2560
_LONGEST_PROMPT = 1024
_CONCURRENCY = 24
_OPENINGS, _OPENING_TOKENS = 32, 6


class Texts(NamedTuple):
    fitted: list[Text]
    held_out: list[Text]


def write_texts(
    config: EngineConfig, files: ModelFiles, prompts: list[list[Message]] | None, context: int
) -> Texts:
    """Chats with one prompt stay on one side, so the held-out ones are really unseen."""
    rng = random.Random(0)
    groups = _generate(config, files, prompts, context)
    if len(groups) < 2:
        raise InputError("the prompts are all alike, so none can be held out")
    rng.shuffle(groups)
    total = sum(len(chat) for group in groups for chat in group)
    held_out = groups.pop()
    while len(groups) > 1 and _count(held_out + groups[-1]) <= _HELD_OUT_SHARE * total:
        held_out += groups.pop()
    fitted = [chat for group in groups for chat in group]
    # The first token draws most of the attention, and a plain completion may start with any.
    starts = [(chat, rng.randrange(len(chat))) for chat in rng.choices(fitted, k=_OPENINGS)]
    openings = [chat[start : start + _OPENING_TOKENS] for chat, start in starts]
    return Texts(
        _with_a_long_text(fitted, context) + openings, _with_a_long_text(held_out, context)
    )


def _generate(
    config: EngineConfig, files: ModelFiles, prompts: list[list[Message]] | None, context: int
) -> list[list[Text]]:
    # Only the tokens are kept, so the quicker weights will do.
    config = dataclasses.replace(config, quantization=config.quantization or "wint8")
    longest = min(_LONGEST_PROMPT, context // 2)
    writer = SelfChat(config, files, prompts, 0, for_training=False, shorten_prompts_to=longest)
    finished = []
    with tqdm(desc="1/5 writing texts", total=_TOKENS, unit="token", mininterval=1) as bar:
        while True:
            for _ in range(4):
                finished += writer.step(_CONCURRENCY)
            by_prompt = defaultdict(list)
            for chat in finished + writer.unfinished_chats():
                text = chat.token_ids[:context].tolist()
                by_prompt[tuple(text[: chat.answer_start])].append(text)
            count = sum(map(_count, by_prompt.values()))
            bar.update(min(count, _TOKENS) - bar.n)
            # Long prompts may be alike in the parts that are kept.
            if count >= _TOKENS * (1 if len(by_prompt) > 1 else 3):
                return list(by_prompt.values())


def _count(texts: list[Text]) -> int:
    return sum(map(len, texts))


def _with_a_long_text(chats: list[Text], context: int) -> list[Text]:
    """Joins some chats, since attention over a long context gives other states."""
    usual_start = statistics.mode(chat[0] for chat in chats)
    chats = sorted(chats, key=lambda chat: chat[0] != usual_start)
    long_text, others = list(chats[0]), []
    for chat in chats[1:]:
        if len(long_text) + len(chat) <= min(_LONG_TEXT_TOKENS, context):
            long_text += chat
        else:
            others.append(chat)
    return [long_text, *others]
