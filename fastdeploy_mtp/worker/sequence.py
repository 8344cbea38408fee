"""The worker's record of one request, and the recipe for sampling its next token."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.backend import LogitEdits, SampleSpec
from fastdeploy_mtp.ipc.messages import Admission


def noise_key(seed: int, choice: int, position: int) -> int:
    """Randomness is a function of the place in the request, so no batch or draft can shift it."""
    digest = hashlib.blake2b(struct.pack("<QII", seed, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class SequenceState:
    def __init__(self, admission: Admission) -> None:
        request = admission.request
        self.token_ids = request.prompt_token_ids + admission.output_token_ids
        self.sampling = sampling = request.sampling
        self._num_prompt_tokens = len(request.prompt_token_ids)
        self._mask_offsets = request.attention_mask_offset or []
        self._has_penalties = bool(
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )

    def last_visible(self, start: int, end: int) -> list[int]:
        given = self._mask_offsets[start:end]
        return [*given, *range(start + len(given), end)]

    def sample_spec(self, drafts: Sequence[int]) -> SampleSpec:
        """How to sample the token that follows the committed ones and then `drafts`."""
        sampling = self.sampling
        position = len(self.token_ids) + len(drafts)
        too_early_to_stop = position - self._num_prompt_tokens < sampling.min_tokens
        needs_edits = self._has_penalties or sampling.logit_bias or too_early_to_stop
        return SampleSpec(
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.top_k,
            noise_key(sampling.seed, sampling.choice, position) if sampling.temperature else 0,
            -1 if sampling.num_logprobs is None else sampling.num_logprobs,
            self._edits(drafts, too_early_to_stop) if needs_edits else None,
        )

    def _edits(self, drafts: Sequence[int], too_early_to_stop: bool) -> LogitEdits:
        """Repetition counts the prompt too; presence and frequency count only the output."""
        sampling = self.sampling
        history = np.array([*self.token_ids, *drafts] if self._has_penalties else [], np.int32)
        biased = np.array(list(sampling.logit_bias), np.int32)
        banned = np.array(list(sampling.stop_token_ids) if too_early_to_stop else [], np.int32)
        columns = np.unique(np.concatenate([history, biased, banned]))

        seen = columns.searchsorted(history)
        repetition = np.ones(len(columns), np.float32)
        repetition[seen] = sampling.repetition_penalty
        counts = np.bincount(seen[self._num_prompt_tokens :], minlength=len(columns))
        biases = -sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        biases = biases.astype(np.float32)
        biases[columns.searchsorted(biased)] += list(sampling.logit_bias.values())
        biases[columns.searchsorted(banned)] = -np.inf
        return LogitEdits(columns, repetition, biases)
