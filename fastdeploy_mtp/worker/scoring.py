"""States and logits at every position of a text, for calibrating and for measuring accuracy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.ipc.messages import (
    NO_STATE,
    Admission,
    ImageInput,
    Pools,
    Request,
    Run,
    Sampling,
    StepPlan,
)
from fastdeploy_mtp.worker.model_runner import ModelRunner


def lone_run(
    pools: Pools,
    start: int,
    num_tokens: int,
    max_drafts: int,
    blocks: list[int],
    request_id: int = 0,
) -> Run:
    """For a request that no scheduler knows of. A smaller window pool is used as a ring."""
    ring = [block % pools.window_blocks for block in blocks] if pools.window else []
    states = request_id if start else NO_STATE, request_id
    return Run(request_id, start, num_tokens, max_drafts, blocks, ring, *states)


def prefill(
    runner: ModelRunner,
    token_ids: list[int],
    first_block: int = 0,
    attention_mask_offset: list[int] | None = None,
    images: Sequence[ImageInput] = (),
) -> np.ndarray:
    """Returns the final states, and leaves the KV in consecutive blocks.

    The runner must be idle, with no prefix cache over it.
    """
    limits, states = runner.limits, []
    request = Request(0, token_ids, Sampling(1), attention_mask_offset, images=list(images))
    admitted = [Admission(request, [])]
    for image in images:
        assert runner.encoder
        runner.encoder.encode_now(image)
    blocks = [first_block + index for index in range(-(-len(token_ids) // limits.block_size))]
    start, offsets = 0, attention_mask_offset or []
    while start < len(token_ids):
        count = min(limits.tokens, len(token_ids) - start)
        while count > 1 and max(offsets[start : start + count], default=0) >= start + count:
            count -= 1  # It would end inside a bidirectional block.
        run = lone_run(runner.pools, start, count, 0, blocks)
        runner.execute(StepPlan([], admitted if start == 0 else [], [run]))
        states.append(runner.target.model.hidden.read(count).copy())
        start += count
    runner.execute(StepPlan([0], [], [], freed_images=[image.key for image in images]))
    return np.concatenate(states)


def logits_in_parts(runner: ModelRunner, states: np.ndarray) -> Iterator[np.ndarray]:
    model, size = runner.target.model, runner.limits.sampled_tokens
    for first in range(0, len(states), size):
        part = states[first : first + size]
        model.hidden.write(part)
        runner.target.compute_logits(range(len(part)))
        yield model.logits.read(len(part)).copy()


def score(
    runner: ModelRunner, token_ids: list[int], attention_mask_offset: list[int] | None = None
) -> Iterator[np.ndarray]:
    """Every position's logits, in parts."""
    return logits_in_parts(runner, prefill(runner, token_ids, 0, attention_mask_offset))


@dataclass
class Comparison:
    """How a changed model predicts texts, beside a reference."""

    tokens: int = 0
    _divergence: float = 0.0
    _reference_loss: float = 0.0
    _loss: float = 0.0
    _agreements: int = 0

    def add(
        self, token_ids: list[int], reference: Iterable[np.ndarray], changed: Iterable[np.ndarray]
    ) -> None:
        """Takes both models' logits for one text, in parts of the same sizes."""
        following = np.array(token_ids[1:], int)
        for expected, actual in zip(reference, changed, strict=True):
            expected, actual = expected[: len(following)], actual[: len(following)]
            chosen = np.arange(len(actual)), following[: len(actual)]
            following = following[len(actual) :]
            expected, actual = _log_softmax(expected), _log_softmax(actual)
            self.tokens += len(actual)
            self._divergence += float((np.exp(expected) * (expected - actual)).sum(axis=1).sum())
            self._reference_loss -= float(expected[chosen].sum())
            self._loss -= float(actual[chosen].sum())
            self._agreements += int((expected.argmax(axis=1) == actual.argmax(axis=1)).sum())

    @property
    def divergence(self) -> float:
        """The mean KL divergence from the reference, in nats."""
        return self._divergence / self.tokens

    @property
    def reference_perplexity(self) -> float:
        return float(np.exp(self._reference_loss / self.tokens))

    @property
    def perplexity_change(self) -> float:
        return float(np.expm1((self._loss - self._reference_loss) / self.tokens))

    @property
    def top1_agreement(self) -> float:
        return self._agreements / self.tokens


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
