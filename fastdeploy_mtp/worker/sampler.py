"""Samples tokens from the target's logits, and checks the drafts against them."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT, REJECTED, Backend, Samples, SampleSpec
from fastdeploy_mtp.ipc.messages import TokenLogprobs
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.sampling.logit_edits import only
from fastdeploy_mtp.sampling_params import MAX_LOGPROBS
from fastdeploy_mtp.worker.batch import Batch
from fastdeploy_mtp.worker.target import Target

_NO_LOGPROB = -9999.0  # JSON has no NaN or infinity, and OpenAI's API and vLLM give this.


class Sampler:
    def __init__(
        self, backend: Backend, target: Target, limits: Limits, reject_drafts: bool = False
    ) -> None:
        self.next_tokens = backend.buffer((limits.tokens,), "int32")
        self._backend, self._target = backend, target
        self._reject_drafts = reject_drafts
        self._max_sampled = limits.sampled_tokens
        shape = (limits.sampled_tokens, 1 + MAX_LOGPROBS)
        self._samples = Samples(backend.buffer(shape, "int32"), backend.buffer(shape, "float32"))

    def sample(self, batch: Batch) -> list[int]:
        """The token that follows each row, or REJECTED for a draft that is not accepted.

        A draft is accepted if its parent is, and it equals the token sampled after the parent.
        """
        target = self._target
        self.next_tokens.write(batch.next_tokens)
        if batch.sampled_rows:
            self._backend.sample(target.model.logits, batch.sample_specs, self._samples)
            self._backend.verify_drafts(
                target.num_sampled,
                target.sampled_rows,
                self._samples,
                target.rows,
                self.next_tokens,
            )
        next_tokens = self.next_tokens.read(len(batch.token_ids)).tolist()
        if self._reject_drafts:
            pairs = zip(next_tokens, batch.parents, strict=True)
            next_tokens = [token if parent == NO_PARENT else REJECTED for token, parent in pairs]
            self.next_tokens.write(next_tokens)
        return next_tokens

    def sampled_tokens(self, count: int) -> np.ndarray:
        """One for each sampled row, rejected drafts included."""
        return self._samples.token_ids.read(count)[:, 0]

    def logprobs(self, samples: Sequence[int], num_top: int) -> list[TokenLogprobs]:
        width = 1 + min(num_top, self._target.model.config.vocab_size)
        token_ids, logprobs = (
            buffer.read(samples[-1] + 1)[list(samples), :width]
            for buffer in (self._samples.token_ids, self._samples.logprobs)
        )
        logprobs = np.where(np.isfinite(logprobs), logprobs, _NO_LOGPROB)
        return [
            TokenLogprobs(ids[0], values[0], list(zip(ids[1:], values[1:], strict=True)))
            for ids, values in zip(token_ids.tolist(), logprobs.tolist(), strict=True)
        ]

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
            scored += self.logprobs(range(len(part)), num_top)
        return scored
