"""Has the model write prompts and answer them, and keeps its hidden states.

The scheduler and the step runner work in this process, so the states never cross a socket.
"""

import dataclasses
import random
import string
from dataclasses import dataclass, field

import numpy as np

from fastdeploy_mtp.config import EngineConfig, SpeculativeConfig
from fastdeploy_mtp.engine.scheduler import Scheduler
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.models.rows import slot_of
from fastdeploy_mtp.text.chat_template import ChatTemplate, Message
from fastdeploy_mtp.text.generation_config import read_generation_config
from fastdeploy_mtp.text.tokenizer import Tokenizer
from fastdeploy_mtp.training.corpus import Chat
from fastdeploy_mtp.training.tasks import Task, draw_task
from fastdeploy_mtp.worker.loading import load_runner
from fastdeploy_mtp.worker.model_files import ModelFiles

MAX_CONTEXT = 4096
MIN_ANSWER_TOKENS = 8
_MAX_ANSWER_TOKENS = 176
_ANSWER_TEMPERATURE = 0.6
_HOLD_OUT_EVERY = 30
_BLOCK_SIZE = 16
_POOL_MEMORY_SHARE = 0.1  # Chats are short, and the corpus needs the room.


@dataclass
class _Turn:
    token_ids: list[int]
    prompt_length: int
    task: Task | None  # set while the model writes the user's turn
    held_out: bool
    block_ids: list[int] = field(default_factory=list)


class SelfChat:
    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        prompts: list[list[Message]] | None,
        chats_begun: int,
        *,
        hold_out: bool = True,
        shorten_prompts_to: int | None = None,
    ) -> None:
        folder, model = files.folder, files.config
        self.chats_begun = chats_begun
        self._hold_out = hold_out
        self._tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder, self._tokenizer)
        eos = self._template.eos_token_id
        self._eos = read_generation_config(folder, model.vocab_size, eos).eos_token_ids
        self._words = self._find_words()
        self._turns: dict[int, _Turn] = {}

        config = dataclasses.replace(
            config,
            speculative_config=SpeculativeConfig("none"),
            kv_cache_quant_type="none",
            max_model_len=min(MAX_CONTEXT, model.max_position_embeddings),
            block_size=_BLOCK_SIZE,
            gpu_memory_utilization=_POOL_MEMORY_SHARE,
        )
        self._runner, ready = load_runner(config)
        self._context = ready.max_model_len
        self._prompts = [
            self._encode_given(number, chat, shorten_prompts_to)
            for number, chat in enumerate(prompts or (), 1)
        ]
        # A file is often sorted by subject, and the time may run out before its end.
        self._prompt_order = [
            0,
            *np.random.default_rng(0).permutation(range(1, len(self._prompts))),
        ]
        self._scheduler = Scheduler(config, ready.num_blocks, max_drafts=0)
        # Kept by slot, so that a prefix hit finds its states too.
        self._hidden = np.zeros(
            (ready.num_blocks * _BLOCK_SIZE, model.layer.hidden_size), np.float16
        )

    def step(self, concurrency: int) -> list[Chat]:
        """Runs one engine step, and returns the chats that it completed."""
        while len(self._turns) < concurrency:
            self._begin_chat()
        plan = self._scheduler.schedule()
        deltas = self._scheduler.commit(plan, self._runner.step(plan))
        count = sum(run.num_tokens for run in plan.runs)
        self._hidden[self._runner.rows.slots.read(count)] = self._runner.model.hidden.read(count)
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
                if turn.task:
                    self._answer_own_prompt(delta.request_id, turn, turn.task)
                elif self._is_usable(turn):
                    chats.append(self._chat(turn))
        return chats

    def unfinished_chats(self) -> list[Chat]:
        return [self._chat(turn) for turn in self._turns.values() if self._is_usable(turn)]

    def _is_usable(self, turn: _Turn) -> bool:
        answered = len(turn.token_ids) - turn.prompt_length
        computed = len(turn.block_ids) * _BLOCK_SIZE >= len(turn.token_ids) - 1
        return not turn.task and answered >= MIN_ANSWER_TOKENS and computed

    def _chat(self, turn: _Turn) -> Chat:
        token_ids = turn.token_ids[:-1]  # The last token has no hidden state.
        slots = [slot_of(turn.block_ids, _BLOCK_SIZE, at) for at in range(len(token_ids))]
        return Chat(
            np.array(token_ids, np.int32), self._hidden[slots], turn.prompt_length, turn.held_out
        )

    def _is_held_out(self, number: int) -> bool:
        return self._hold_out and number % _HOLD_OUT_EVERY == 0

    def _begin_chat(self) -> None:
        number = self.chats_begun
        self.chats_begun += 1
        if self._prompts:
            index = int(self._prompt_order[number % len(self._prompts)])
            self._answer(number, self._prompts[index], self._is_held_out(index))
            return
        task = draw_task(random.Random(number), self._words)
        held_out = self._is_held_out(number)
        if task.bare:
            prompt = self._tokenizer.encode(task.opening.lstrip())
            self._answer(number, prompt, held_out, task.max_tokens)
            return
        mark = "\0"
        before_user_text = self._render(mark).partition(mark)[0]
        prompt = self._encode(before_user_text + task.opening) or self._encode("\n")
        sampling = Sampling(task.max_tokens, 1.0, top_p=0.95, min_tokens=task.min_tokens)
        self._submit(2 * number, prompt, sampling, task, held_out)

    def _answer_own_prompt(self, request_id: int, turn: _Turn, task: Task) -> None:
        written = self._tokenizer.decode(turn.token_ids[turn.prompt_length :])
        prompt = self._encode(self._render(task.opening + written + task.closing))
        self._answer(request_id // 2, prompt, turn.held_out)

    def _answer(
        self, number: int, prompt: list[int], held_out: bool, length: int = _MAX_ANSWER_TOKENS
    ) -> None:
        temperature = 0.0 if held_out else _ANSWER_TEMPERATURE
        sampling = Sampling(length, temperature, min_tokens=MIN_ANSWER_TOKENS)
        self._submit(2 * number + 1, prompt, sampling, None, held_out)

    def _submit(
        self, request_id: int, prompt: list[int], sampling: Sampling, task: Task | None, held: bool
    ) -> None:
        prompt = prompt[-(self._context - MIN_ANSWER_TOKENS) :]
        sampling.max_tokens = min(sampling.max_tokens, self._context - len(prompt))
        sampling.seed = request_id
        sampling.stop_token_ids = self._eos
        self._turns[request_id] = _Turn(list(prompt), len(prompt), task, held)
        self._scheduler.add(Request(request_id, prompt, sampling))

    def _render(self, user_text: str) -> str:
        if self._template.source is None:
            return user_text + "\n\n"
        return self._template.render([{"role": "user", "content": user_text}])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=self._template.source is None)

    def _encode_given(self, number: int, messages: list[Message], kept: int | None) -> list[int]:
        try:
            if self._template.source is None:
                token_ids = self._encode("\n\n".join(str(m.get("content")) for m in messages))
            else:
                _, token_ids = self._template.encode(messages)
        except InputError as error:
            raise InputError(f"prompt {number}: {error}") from None
        limit = self._context - MIN_ANSWER_TOKENS
        if kept and len(token_ids) > kept:
            return token_ids[: kept // 2] + token_ids[-(kept // 2) :]
        if len(token_ids) > limit:
            raise InputError(f"prompt {number} has {len(token_ids)} tokens; the limit is {limit}")
        return token_ids

    def _find_words(self) -> list[str]:
        """The vocabulary's whole words, which reach every subject that the model knows."""
        pieces = (self._tokenizer.token_bytes(token) for token in range(self._tokenizer.size))
        words = [
            piece[1:].decode() for piece in pieces if piece[:1] == b" " and piece[1:].isalpha()
        ]
        return words or list(string.ascii_lowercase)
