"""The worker's record of one request, and the recipe for sampling its next token."""

import hashlib
import struct
from collections.abc import Sequence

from fastdeploy_mtp.backend import SampleSpec
from fastdeploy_mtp.ipc.messages import Admission
from fastdeploy_mtp.speculative.tree import Subject
from fastdeploy_mtp.worker.logit_edits import LogitEditor


def noise_key(seed: int, choice: int, position: int) -> int:
    """Randomness is a function of the place in the request, so no batch or draft can shift it."""
    digest = hashlib.blake2b(struct.pack("<QII", seed, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class SequenceState:
    def __init__(self, admission: Admission) -> None:
        request = admission.request
        self.token_ids = request.prompt_token_ids + admission.output_token_ids
        self.subject = Subject(request, self.token_ids, self.sample_spec)
        self.sampling = sampling = request.sampling
        self._num_prompt_tokens = len(request.prompt_token_ids)
        self._mask_offsets = request.attention_mask_offset or []
        self._editor = LogitEditor(sampling, request.prompt_token_ids)
        self._editor.commit(admission.output_token_ids)

    def commit(self, token_ids: Sequence[int]) -> None:
        self.token_ids += token_ids
        self._editor.commit(token_ids)

    def last_visible(self, start: int, end: int) -> list[int]:
        given = self._mask_offsets[start:end]
        return [*given, *range(start + len(given), end)]

    def sample_spec(self, drafts: Sequence[int]) -> SampleSpec:
        """How to sample the token that follows the committed ones and then `drafts`."""
        sampling = self.sampling
        position = len(self.token_ids) + len(drafts)
        may_stop = position - self._num_prompt_tokens >= sampling.min_tokens
        return SampleSpec(
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.top_k,
            noise_key(sampling.seed, sampling.choice, position) if sampling.temperature else 0,
            -1 if sampling.num_logprobs is None else sampling.num_logprobs,
            self._editor.edits(drafts, may_stop),
        )
