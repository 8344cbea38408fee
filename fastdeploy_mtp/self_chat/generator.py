"""Has the model write prompts and answer them, and keeps its hidden states.

The engine works in this process, so the states never cross a socket.
"""

import contextlib
import dataclasses
import itertools
import logging
import random
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fastdeploy_mtp.chat.conversation import Conversation
from fastdeploy_mtp.chat.messages import Message, read_messages
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder
from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.in_process import InProcessEngine
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.models.rows import slot_of
from fastdeploy_mtp.self_chat.tasks import Task, draw_next_task, draw_task
from fastdeploy_mtp.text.generation_config import read_generation_config

MAX_CONTEXT = 4096
MIN_ANSWER_TOKENS = 8
_MAX_ANSWER_TOKENS = 176
_ANSWER_TEMPERATURE = 0.6
_HOLD_OUT_EVERY = 30
# One chat in this many goes on for turn after turn, which makes about a quarter of the tokens.
_LONG_EVERY, _LONG_CHAT = 29, 2000
_BLOCK_SIZE = 16
_POOL_MEMORY_SHARE = 0.1  # Chats are short, and the corpus needs the room.
_NO_SPECULATION = SpeculativeConfig("none")

logger = logging.getLogger("fastdeploy_mtp")


@dataclass(frozen=True)
class Chat:
    token_ids: np.ndarray
    hidden: np.ndarray  # float16: the target's state after its final norm, one row per token
    aux: np.ndarray  # float16: its auxiliary hidden states, side by side
    answer_start: int
    held_out: bool  # such answers are greedy, so that they show what greedy decoding would accept


@dataclass
class _Conversation:
    number: int
    held_out: bool
    is_long: bool = False
    rng: random.Random = field(default_factory=random.Random)
    messages: list[Message] = field(default_factory=list)
    so_far: Chat | None = None  # up to its last whole answer
    shown: Prompt | None = None  # a prompt from the file, if it has images


@dataclass
class _Turn:
    conversation: _Conversation
    token_ids: list[int]
    prompt_length: int
    task: Task | None  # set while the model writes the user's turn
    block_ids: list[int] = field(default_factory=list)


class SelfChat:
    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        prompts: list[list[Message]] | None,
        chats_begun: int,
        *,
        aux_layers: Sequence[int] = (),
        for_training: bool = True,
        shorten_prompts_to: int | None = None,
        speculative: SpeculativeConfig = _NO_SPECULATION,
    ) -> None:
        """Only chats `for_training` have states, and are sometimes held out or long.

        The states are right only without speculation.
        """
        source, model = files.source, files.config
        self.chats_begun = chats_begun
        self._for_training = for_training
        self._request_ids = itertools.count()
        # Shortening would cut through images.
        has_images = bool(
            files.encoder and not shorten_prompts_to and any(map(_has_images, prompts or ()))
        )
        config = dataclasses.replace(
            config,
            speculative_config=speculative,
            kv_cache_quant_type="none",
            max_model_len=min(MAX_CONTEXT, model.max_position_embeddings),
            block_size=_BLOCK_SIZE,
            gpu_memory_utilization=_POOL_MEMORY_SHARE,
            limit_mm_per_prompt=config.limit_mm_per_prompt if has_images else {"image": 0},
            mm_processor_kwargs=config.mm_processor_kwargs if has_images else None,
            allowed_local_media_path="/",  # The prompts are the user's own.
        )
        vision = files.encoder.spec if files.encoder and has_images else None
        self._builder = PromptBuilder(
            source.tokenizer_folder, model, config, source.template_folder, vision
        )
        self._tokenizer, self._template = self._builder.tokenizer, self._builder.template
        self._eos = read_generation_config(
            source.generation_folder, model.vocab_size, self._tokenizer
        ).eos_token_ids
        self._words = self._find_words()
        self._turns: dict[int, _Turn] = {}

        self.engine = InProcessEngine(config, aux_layers)
        self.runner, ready = self.engine.runner, self.engine.ready
        self._context = ready.max_model_len
        # Pixels are too large to hold for a whole file, so prompts with images are made when due.
        self._given = prompts or []
        self._prompts = [
            None
            if vision and _has_images(chat)
            else self._encode_given(number, chat, shorten_prompts_to)
            for number, chat in enumerate(self._given, 1)
        ]
        # A mistake is mostly in all of them. These two also ensure a held-out chat and another.
        for index, token_ids in enumerate(self._prompts[:2]):
            if not token_ids:
                self._with_images(index)
        # A file is often sorted by subject, and the time may run out before its end.
        self._prompt_order = [
            0,
            *np.random.default_rng(0).permutation(range(1, len(self._prompts))),
        ]
        decoder = self.runner.target.model
        outputs = [decoder.hidden, *(decoder.aux_hidden_states[layer] for layer in aux_layers)]
        self._kept_outputs = outputs if for_training else []
        # Kept by slot, so that a prefix hit finds its states too.
        slots, size = ready.num_blocks * _BLOCK_SIZE, model.hidden_size
        self._states = np.zeros((slots, len(self._kept_outputs), size), np.float16)

    def step(self, concurrency: int) -> list[Chat]:
        """Runs one engine step, and returns the chats that it completed."""
        while len(self._turns) < concurrency:
            self._begin_chat()
        deltas = self.engine.step()
        plan = self.runner.last_step.plan
        count = sum(run.num_tokens for run in plan.runs)
        slots = self.runner.target.rows.slots.read(count)
        for index, output in enumerate(self._kept_outputs):
            self._states[slots, index] = output.read(count)
        for request_id in plan.released:
            if request_id in self._turns:
                self._turns[request_id].block_ids = []
        for run in plan.runs:
            self._turns[run.request_id].block_ids = run.block_ids

        chats = []
        for delta in deltas:
            turn = self._turns[delta.request_id]
            turn.token_ids += delta.token_ids
            if delta.finish_reason:
                del self._turns[delta.request_id]
                if chat := self._follow(turn):
                    chats.append(chat)
        return chats

    def unfinished_chats(self) -> list[Chat]:
        return [chat for turn in self._turns.values() if (chat := self._latest(turn))]

    def held_out_prompts(self) -> Iterator[Prompt]:
        """Those of the file that training leaves out."""
        for index in range(0, len(self._prompts), _HOLD_OUT_EVERY):
            with contextlib.suppress(InputError):  # Generating has warned of it.
                token_ids = self._prompts[index]
                yield Prompt(None, token_ids) if token_ids else self._with_images(index)

    def greedy_request(self, prompt: Prompt, max_tokens: int) -> Request:
        """For a caller that steps the `engine` itself."""
        return self._request(prompt, Sampling(max_tokens, min_tokens=MIN_ANSWER_TOKENS))

    def _follow(self, turn: _Turn) -> Chat | None:
        """Starts the conversation's next turn, or else returns it."""
        conversation = turn.conversation
        written = self._tokenizer.decode(turn.token_ids[turn.prompt_length :])
        if task := turn.task:
            content = task.opening + written + task.closing
            conversation.messages.append({"role": "user", "content": content})
            self._answer(conversation, self._encode(self._render(conversation.messages)))
            return None
        conversation.so_far = self._latest(turn)
        if not conversation.is_long or len(turn.token_ids) > min(_LONG_CHAT, self._context // 2):
            return conversation.so_far
        conversation.messages.append({"role": "assistant", "content": written})
        self._write_prompt(conversation, draw_next_task(conversation.rng, self._words))
        return None

    def _latest(self, turn: _Turn) -> Chat | None:
        return self._chat(turn) if self._is_usable(turn) else turn.conversation.so_far

    def _is_usable(self, turn: _Turn) -> bool:
        answered = len(turn.token_ids) - turn.prompt_length
        computed = len(turn.block_ids) * _BLOCK_SIZE >= len(turn.token_ids) - 1
        return not turn.task and answered >= MIN_ANSWER_TOKENS and computed

    def _chat(self, turn: _Turn) -> Chat:
        token_ids = turn.token_ids[:-1]  # The last token has no hidden state.
        slots = [slot_of(turn.block_ids, _BLOCK_SIZE, at) for at in range(len(token_ids))]
        return Chat(
            np.array(token_ids, np.int32),
            self._states[slots, :1].reshape(len(slots), -1),
            self._states[slots, 1:].reshape(len(slots), -1),
            turn.prompt_length,
            turn.conversation.held_out,
        )

    def _begin_chat(self) -> None:
        number = self.chats_begun
        self.chats_begun += 1
        index = int(self._prompt_order[number % len(self._prompts)]) if self._prompts else number
        held_out = self._for_training and index % _HOLD_OUT_EVERY == 0
        conversation = _Conversation(number, held_out, rng=random.Random(number))
        if self._prompts:
            if token_ids := self._prompts[index]:
                self._answer(conversation, token_ids)
                return
            try:
                conversation.shown = self._with_images(index)
            except InputError as error:  # It must not end a long run.
                if number < len(self._prompts):
                    logger.warning("Skipping %s", error)
            else:
                self._answer(conversation, conversation.shown.token_ids)
            return
        task = draw_task(conversation.rng, self._words)
        if task.bare:
            self._answer(
                conversation, self._tokenizer.encode(task.opening.lstrip()), task.max_tokens
            )
            return
        conversation.is_long = self._for_training and number % _LONG_EVERY == _LONG_EVERY // 2
        self._write_prompt(conversation, task)

    def _write_prompt(self, conversation: _Conversation, task: Task) -> None:
        mark = "\0\0\0"
        rendered = self._render([*conversation.messages, {"role": "user", "content": mark}])
        prompt = self._encode(rendered.rpartition(mark)[0] + task.opening) or self._encode("\n")
        sampling = Sampling(task.max_tokens, 1.0, top_p=0.95, min_tokens=task.min_tokens)
        self._submit(conversation, prompt, sampling, task)

    def _answer(
        self, conversation: _Conversation, prompt: list[int], length: int = _MAX_ANSWER_TOKENS
    ) -> None:
        temperature = 0.0 if conversation.held_out else _ANSWER_TEMPERATURE
        sampling = Sampling(length, temperature, min_tokens=MIN_ANSWER_TOKENS)
        self._submit(conversation, prompt, sampling, None)

    def _submit(
        self, conversation: _Conversation, prompt: list[int], sampling: Sampling, task: Task | None
    ) -> None:
        prompt = prompt[-(self._context - MIN_ANSWER_TOKENS) :]
        sampling.seed = 2 * conversation.number + (task is None)
        request = self._request(conversation.shown or Prompt(None, prompt), sampling)
        self._turns[request.request_id] = _Turn(conversation, list(prompt), len(prompt), task)
        self.engine.add(request)

    def _request(self, prompt: Prompt, sampling: Sampling) -> Request:
        sampling.max_tokens = min(sampling.max_tokens, self._context - len(prompt.token_ids))
        sampling.stop_token_ids = self._eos
        number, offsets = next(self._request_ids), prompt.attention_mask_offset
        return Request(number, prompt.token_ids, sampling, offsets, images=prompt.images)

    def _with_images(self, index: int) -> Prompt:
        try:
            prompt = self._builder.chat(Conversation(read_messages(self._given[index])))
        except InputError as error:
            raise InputError(f"prompt {index + 1}: {error}") from None
        if prompt.left_out:
            raise InputError(f"prompt {index + 1}: its {prompt.left_out[0]} part cannot be used")
        self._check_length(index + 1, prompt.token_ids)
        return prompt

    def _render(self, messages: list[Message]) -> str:
        if self._template.source is None:
            return "".join(f"{message['content']}\n\n" for message in messages)
        return self._template.encode_messages(messages).text

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=self._template.source is None)

    def _encode_given(self, number: int, messages: list[Message], kept: int | None) -> list[int]:
        try:
            if self._template.source is None:
                token_ids = self._encode("\n\n".join(str(m.get("content")) for m in messages))
            else:
                token_ids = self._template.encode_messages(messages).token_ids
        except InputError as error:
            raise InputError(f"prompt {number}: {error}") from None
        if kept and len(token_ids) > kept:
            return token_ids[: kept // 2] + token_ids[-(kept // 2) :]
        self._check_length(number, token_ids)
        return token_ids

    def _check_length(self, number: int, token_ids: list[int]) -> None:
        if len(token_ids) > (limit := self._context - MIN_ANSWER_TOKENS):
            raise InputError(f"prompt {number} has {len(token_ids)} tokens; the limit is {limit}")

    def _find_words(self) -> list[str]:
        """The vocabulary's whole words, which reach every subject that the model knows."""
        pieces = (self._tokenizer.token_bytes(token) for token in range(self._tokenizer.size))
        words = [
            piece[1:].decode() for piece in pieces if piece[:1] == b" " and piece[1:].isalpha()
        ]
        return words or list(string.ascii_lowercase)


def _has_images(messages: list[Message]) -> bool:
    return any(turn.images for turn in read_messages(messages))
