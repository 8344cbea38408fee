"""Distils a head from a corpus of the target's hidden states."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import functional
from safetensors.numpy import save

from fastdeploy_mtp.errors import EngineError
from fastdeploy_mtp.formats.trained_head import TrainedHead
from fastdeploy_mtp.formats.versioned import write_whole
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.self_chat.generator import MAX_CONTEXT, Chat
from fastdeploy_mtp.training.copying import wire_for_copying
from fastdeploy_mtp.training.corpus import read_tensors
from fastdeploy_mtp.training.head import TrainableHead, Unroll
from fastdeploy_mtp.training.optimizer import Muon

RECIPE = "wired for copying, then KL and state regression against the target, with Muon"
REPORTED_DEPTHS = 4
_DRAFT_VOCAB_SIZE = 8192
_BATCH_ROWS = 1024
_WINDOW_ROWS = 512
_MOST_CONTEXT_ROWS = 12 * _BATCH_ROWS
_LEARNING_RATE, _TUNING_RATE = 7e-4, 3e-4
_TUNED_WIDTH = 960  # The rates suit models up to this wide. A step moves wider layers more.
# At the full rate, early noise erases the initialisation for copying.
_SLOWED = {"copying_qkv": 0.1, "output": 0.1}
_WARM_UP_STEPS = 10
# A sharper teacher puts the effort into its likeliest token, which is what a draft must match.
_TEACHER_TEMPERATURE = 0.7
_REGRESSION_WEIGHT = 15.0
# A step's softmax covers the commonest tokens, the batch's own, and a sample of the others.
_COMMON_TOKENS, _SAMPLED_TOKENS = 2048, 512
# Deeper drafts are trained once the first is good enough to feed them.
_UNROLL_FROM = 0.7
_DEPTH_DECAY = 0.5
_WEIGHTS_FILE = "trainer.safetensors"


class Acceptance(NamedTuple):
    by_depth: list[float]  # the share of positions at which all drafts so far are right
    positions: int


class Trainer:
    def __init__(
        self,
        model: ModelConfig,
        embeddings: np.ndarray,
        lm_head: np.ndarray,
        chats: Sequence[Chat],
        aux_layers: Sequence[int],
        initial: TrainedHead | None = None,
        image_token_id: int = -1,
    ) -> None:
        self._chats = chats
        self._windows = [window for chat in chats for window in _windows(chat, image_token_id)]
        self._embeddings, self._lm_head = embeddings, lm_head

        counts = np.bincount(
            np.concatenate([c.token_ids for c in chats]), minlength=model.vocab_size
        )
        # Tokenizers number their tokens roughly by frequency, which ranks the ones rarely seen.
        expected = counts + model.vocab_size / 8 / (1 + np.arange(model.vocab_size))
        if initial:  # A small corpus adds to the tokens that the head drafts, and displaces few.
            expected[initial.draft_token_ids()] += 1
        self._by_frequency = np.argsort(-expected, kind="stable")
        self.draft_token_ids = np.sort(self._by_frequency[:_DRAFT_VOCAB_SIZE])

        sample = np.concatenate([chat.hidden for chat in chats[:32]]).astype(np.float32)
        self._state_variance = float(sample.var(axis=0).mean())
        output_gain = np.full(sample.shape[1], np.sqrt(np.square(sample).mean()))
        self.head = TrainableHead(model, output_gain, MAX_CONTEXT + REPORTED_DEPTHS, aux_layers)
        if aux_layers:
            aux = np.concatenate([chat.aux[chat.answer_start :] for chat in chats[:200]])
            channel_sizes = np.sqrt(np.square(aux, dtype=np.float32).mean(0) + 1e-6)
            self.head.aux_gain.set_value((output_gain[0] / channel_sizes).astype(np.float32))
        if initial:
            self.head.load(initial)
        else:
            wire_for_copying(
                self.head, embeddings, [_after_images(each, image_token_id) for each in chats]
            )
        for_width = min(1.0, _TUNED_WIDTH / model.hidden_size)
        self._learning_rate = for_width * (_TUNING_RATE if initial else _LEARNING_RATE)
        self._optimizer = Muon(self.head.parameters, _SLOWED, is_wide=for_width < 1)
        self._unseen: list[int] = []

    def step(self, number: int, fraction_done: float) -> tuple[int, float]:
        """Returns the rows trained on, and the share whose first draft matched the target."""
        rng = np.random.default_rng(number)
        depths = 1 if fraction_done < _UNROLL_FROM else 2
        chats, firsts = self._next_batch(rng)
        batch, targets = self._lay_out(chats, firsts, depths)
        token_ids = np.concatenate([chat.token_ids for chat in chats])
        hidden = np.concatenate([chat.hidden for chat in chats])
        sampled = rng.choice(self.draft_token_ids, _SAMPLED_TOKENS)
        columns = np.unique(
            np.concatenate([self._by_frequency[:_COMMON_TOKENS], token_ids, sampled])
        )
        lm_head = _floats(self._lm_head[columns])

        surrogate, agreements = 0.0, []
        for depth, states in enumerate(self.head.unroll(batch)):
            gradient, agreement = self._loss_gradient(
                states, _floats(hidden[targets[depth]]), lm_head
            )
            surrogate += (states * gradient).sum() * (_DEPTH_DECAY**depth / _BATCH_ROWS)
            agreements.append(agreement)
        if not np.isfinite(float(surrogate)):
            raise EngineError(
                f"training diverged at step {number}, so no head was written. Deleting "
                f"state/{_WEIGHTS_FILE} starts it again on the same chats"
            )
        paddle.autograd.backward([surrogate])
        schedule = min((number + 1) / _WARM_UP_STEPS, 1.0, (1 - fraction_done) / 0.8)
        self._optimizer.step(self._learning_rate * schedule)
        return len(batch.start_rows), agreements[0]

    @paddle.no_grad()
    def _loss_gradient(
        self, states: paddle.Tensor, wanted: paddle.Tensor, lm_head: paddle.Tensor
    ) -> tuple[paddle.Tensor, float]:
        """Written out, since autograd through Paddle's log_softmax is far slower on CPU."""
        student = functional.softmax(paddle.matmul(states, lm_head, transpose_y=True))
        teacher = functional.softmax(
            paddle.matmul(wanted / _TEACHER_TEMPERATURE, lm_head, transpose_y=True)
        )
        agreement = np.mean(student[::4].numpy().argmax(1) == teacher[::4].numpy().argmax(1))
        regression = 2 * _REGRESSION_WEIGHT / (self._state_variance * states.shape[1])
        return (student - teacher) @ lm_head + (states - wanted) * regression, float(agreement)

    @paddle.no_grad()
    def evaluate(self, greedy_chats: Sequence[Chat]) -> Acceptance:
        lm_head = _floats(self._lm_head[self.draft_token_ids])
        accepted, total = np.zeros(REPORTED_DEPTHS), 0
        for chat in greedy_chats:
            batch, targets = self._lay_out(
                [chat], [chat.answer_start - 1], REPORTED_DEPTHS, spare=1
            )
            standing = np.ones(len(batch.start_rows), bool)
            for depth, states in enumerate(self.head.unroll(batch)):
                best = paddle.matmul(states, lm_head, transpose_y=True).numpy().argmax(1)
                standing &= self.draft_token_ids[best] == chat.token_ids[targets[depth] + 1]
                accepted[depth] += standing.sum()
            total += len(standing)
        return Acceptance((accepted / total).tolist(), total)

    def _next_batch(self, rng: np.random.Generator) -> tuple[list[Chat], list[int]]:
        """Chats, and the first row to train on in each. User turns count half the time."""
        chats: list[Chat] = []
        firsts: list[int] = []
        context = 0
        while context - sum(firsts) < _BATCH_ROWS and context < _MOST_CONTEXT_ROWS:
            self._unseen = self._unseen or rng.permutation(len(self._windows)).tolist()
            chat, first = self._windows[self._unseen.pop()]
            answer = chat.answer_start - 1
            template = _common_prefix_length(chat, self._chats[int(rng.integers(len(self._chats)))])
            last = len(chat.token_ids) - REPORTED_DEPTHS
            if min(answer, template) >= last:
                continue  # It lies within a system prompt that other chats share.
            chats.append(chat)
            context += len(chat.token_ids)
            skips_user = answer < last and rng.random() < 0.5
            firsts.append(max(first, answer if skips_user else min(answer, template, last)))
        return chats, firsts

    def _lay_out(
        self, chats: Sequence[Chat], firsts: Sequence[int], depths: int, spare: int = 0
    ) -> tuple[Unroll, list[np.ndarray]]:
        """Also returns, per depth, the rows whose target states the chains should reproduce."""
        lengths = [len(chat.token_ids) for chat in chats]
        offsets = np.cumsum([0, *lengths[:-1]])
        starts = [
            offset + np.arange(first, length - depths - spare)
            for offset, first, length in zip(offsets, firsts, lengths, strict=True)
        ]
        start_rows = np.concatenate(starts)
        token_ids = np.concatenate([chat.token_ids for chat in chats])
        targets = [start_rows + depth for depth in range(1, depths + 1)]
        batch = Unroll(
            hidden=_floats(np.concatenate([chat.hidden for chat in chats])),
            aux=_floats(np.concatenate([chat.aux for chat in chats])),
            # A chat's last row gets the wrong token, but no chain sees that row.
            embeddings=_floats(self._embeddings[np.roll(token_ids, -1)]),
            positions=np.concatenate([np.arange(length) for length in lengths]),
            lengths=lengths,
            start_rows=start_rows,
            starts_per_chat=[len(each) for each in starts],
            later_embeddings=[_floats(self._embeddings[token_ids[rows]]) for rows in targets[1:]],
        )
        return batch, targets

    def _state(self) -> dict[str, paddle.Tensor]:
        gain = {"tap_gain": self.head.aux_gain} if self.head.aux_layers else {}
        return self.head.parameters | gain | self._optimizer.state

    def save(self, folder: Path) -> None:
        write_whole(folder / _WEIGHTS_FILE, save({k: v.numpy() for k, v in self._state().items()}))

    def restore(self, folder: Path) -> bool:
        """Says whether there was anything to restore."""
        if not (folder / _WEIGHTS_FILE).exists():
            return False
        saved = read_tensors(folder / _WEIGHTS_FILE)
        for name, tensor in self._state().items():
            tensor.set_value(saved[name])
        return True


def _end_of_images(chat: Chat, image_token_id: int) -> int:
    return (
        int(np.flatnonzero(chat.token_ids[: chat.answer_start] == image_token_id).max(initial=-1))
        + 1
    )


def _after_images(chat: Chat, image_token_id: int) -> Chat:
    start = _end_of_images(chat, image_token_id)
    rows = chat.token_ids[start:], chat.hidden[start:], chat.aux[start:]
    return Chat(*rows, chat.answer_start - start, chat.held_out)


def _windows(chat: Chat, image_token_id: int) -> list[tuple[Chat, int]]:
    """Cuts a long chat into stretches to train on, each with all that came before it.

    They begin after the last image, since its tokens are never drafted.
    """
    start, length = (
        min(_end_of_images(chat, image_token_id), chat.answer_start - 1),
        len(chat.token_ids),
    )
    cuts = np.linspace(start, length, -(-(length - start) // _WINDOW_ROWS) + 1).astype(int).tolist()
    return [
        (
            replace(
                chat, token_ids=chat.token_ids[:end], hidden=chat.hidden[:end], aux=chat.aux[:end]
            ),
            first,
        )
        for first, end in pairwise(cuts)
    ]


def _floats(values: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(values.astype(np.float32))


def _common_prefix_length(first: Chat, second: Chat) -> int:
    shortest = min(len(first.token_ids), len(second.token_ids))
    return int(np.cumprod(first.token_ids[:shortest] == second.token_ids[:shortest]).sum())
