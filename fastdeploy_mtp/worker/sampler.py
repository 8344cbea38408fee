"""Samples tokens from the target's logits, and checks the drafts against them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastdeploy_mtp.backend import (
    NO_PARENT,
    REJECTED,
    AsyncOps,
    Backend,
    Buffer,
    Readback,
    Samples,
    SampleSpec,
)
from fastdeploy_mtp.ipc.messages import TokenLogprobs
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.sampling.logit_edits import only
from fastdeploy_mtp.sampling_params import MAX_LOGPROBS
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.target import Target

_NO_LOGPROB = -9999.0  # JSON has no NaN or infinity, and OpenAI's API and vLLM give this.


class SamplerOutput(NamedTuple):
    next_tokens: list[int]  # after each row, or REJECTED for a draft that is not accepted
    # By sample, if any has logprobs
    token_ids: np.ndarray = np.empty(0)
    token_logprobs: np.ndarray = np.empty(0)

    def logprobs(self, samples: Sequence[int], num_top: int) -> list[TokenLogprobs]:
        token_ids, logprobs = (
            each[list(samples), : 1 + num_top] for each in (self.token_ids, self.token_logprobs)
        )
        logprobs = np.where(np.isfinite(logprobs), logprobs, _NO_LOGPROB)
        return [
            TokenLogprobs(ids[0], values[0], list(zip(ids[1:], values[1:], strict=True)))
            for ids, values in zip(token_ids.tolist(), logprobs.tolist(), strict=True)
        ]


class Sampler:
    def __init__(
        self, backend: Backend, target: Target, limits: Limits, reject_drafts: bool = False
    ) -> None:
        self.next_tokens = backend.buffer((limits.tokens,), "int32")
        self._backend, self._target = backend, target
        self._reject_drafts = reject_drafts
        self._max_sampled = limits.sampled_tokens
        shape = (limits.sampled_tokens, 1 + min(MAX_LOGPROBS, target.model.config.vocab_size))
        self._samples = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))
        self._sample_buffers = self._samples.token_ids, self._samples.logprobs

    def sample(self, batch: Batch) -> SamplerOutput:
        """A draft is accepted if its parent is, and it equals the token sampled there."""
        self._verify(batch, self._backend.sample)
        tokens, *samples = (buffer.read(rows) for buffer, rows in self._results(batch))
        next_tokens = tokens.tolist()
        if self._reject_drafts:
            pairs = zip(next_tokens, batch.parents, strict=True)
            next_tokens = [token if parent == NO_PARENT else REJECTED for token, parent in pairs]
            self.next_tokens.write(next_tokens)
        return SamplerOutput(next_tokens, *samples)

    def sample_later(
        self, ops: AsyncOps, batch: Batch, noise_keys: Buffer | None
    ) -> Callable[[], Readback]:
        """The arrays that come back are the fields of a SamplerOutput."""
        self._verify(
            batch, partial(ops.sample_with_keys, token_of_column=None, noise_keys=noise_keys)
        )
        return ops.read_later(self._results(batch))

    def sampled_tokens(self, count: int) -> np.ndarray:
        """One for each sampled row, rejected drafts included."""
        return self._samples.token_ids.read(count)[:, 0]

    def prompt_logprobs(
        self, first_row: int, token_ids: Sequence[int], num_top: int
    ) -> list[TokenLogprobs]:
        """Of given tokens after consecutive rows. It overwrites the step's logits and samples."""
        scored = []
        for start in range(0, len(token_ids), self._max_sampled):
            part = token_ids[start : start + self._max_sampled]
            self._target.compute_logits(range(first_row + start, first_row + start + len(part)))
            specs = [SampleSpec(num_logprobs=num_top, edits=only(token)) for token in part]
            self._backend.sample(self._target.model.logits, specs, self._samples)
            output = SamplerOutput([], *(each.read(len(part)) for each in self._sample_buffers))
            scored += output.logprobs(range(len(part)), num_top)
        return scored

    def _verify(
        self, batch: Batch, sample: Callable[[Buffer, Sequence[SampleSpec], Samples], None]
    ) -> None:
        target = self._target
        self.next_tokens.write(batch.next_tokens)
        if batch.sampled_rows:
            sample(target.model.logits, batch.sample_specs, self._samples)
            sampled = target.num_sampled, target.sampled_rows, self._samples
            self._backend.verify_drafts(*sampled, target.rows, self.next_tokens)

    def _results(self, batch: Batch) -> list[tuple[Buffer, int]]:
        results = [(self.next_tokens, len(batch.token_ids))]
        if any(spec.num_logprobs >= 0 for spec in batch.sample_specs):
            results += [(each, len(batch.sampled_rows)) for each in self._sample_buffers]
        return results
