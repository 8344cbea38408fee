"""The worker's record of one request, which says how to sample its next token."""

import functools
import hashlib
import struct
from collections.abc import Sequence

from fastdeploy_mtp.backend import SampleSpec
from fastdeploy_mtp.ipc.messages import Admission, ThinkingLimit
from fastdeploy_mtp.sampling.grammar import GrammarState
from fastdeploy_mtp.sampling.logit_edits import LogitEditor, only

_OPENING_TOKENS = 2  # A line break may come before <think>.


@functools.lru_cache(1 << 13)  # The drafters and the target ask for the same places.
def noise_key(seed: int, choice: int, position: int) -> int:
    """Randomness is a function of the place in the request, so no batch or draft can shift it."""
    digest = hashlib.blake2b(struct.pack("<QII", seed, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class SequenceState:
    def __init__(self, admission: Admission, grammar: GrammarState | None = None) -> None:
        self.request = request = admission.request
        self.token_ids = request.prompt_token_ids + admission.output_token_ids
        self.grammar = grammar
        self.sampling = sampling = request.sampling
        self.has_ended = False
        self._num_prompt_tokens = len(request.prompt_token_ids)
        self._mask_offsets = request.attention_mask_offset or []
        self._editor = LogitEditor(sampling, request.prompt_token_ids)
        self._editor.commit(admission.output_token_ids)

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens + self._num_prompt_tokens - len(self.token_ids)

    @property
    def reads_outputs(self) -> bool:
        """Whether how a token is sampled depends on those before it."""
        return bool(self._editor.reads_outputs or self.grammar or self.sampling.thinking_limit)

    def needs_host(self, start: int) -> bool:
        """Whether a run from `start` has images to put in, or a prompt to score."""
        has_extras = self.request.images or self.sampling.num_prompt_logprobs is not None
        return bool(has_extras) and start < self._num_prompt_tokens

    def reaches_min_tokens(self, within: int) -> bool:
        """Whether stop tokens become allowed in so many more tokens."""
        missing = self._num_prompt_tokens + self.sampling.min_tokens - len(self.token_ids)
        return 0 < missing <= within and missing < self.tokens_left

    def commit(self, token_ids: Sequence[int]) -> None:
        self.token_ids += token_ids
        self._editor.commit(token_ids)
        stops = not self.sampling.stop_token_ids.isdisjoint(token_ids)
        self.has_ended = stops or self.tokens_left <= 0
        if self.grammar and not stops:
            self.grammar.commit(token_ids)

    def grammar_error(self, token_ids: Sequence[int]) -> str | None:
        """Why these sampled tokens cannot be committed."""
        if not (grammar := self.grammar):
            return None
        if not all(grammar.allows(token_ids[:at], token) for at, token in enumerate(token_ids)):
            return grammar.error or "every token that the grammar allows is banned"
        return grammar.error

    def prompt_tokens_to_score(self, start: int, end: int) -> list[int]:
        """What follows each token from `start` to `end`, if prompt logprobs are still wanted."""
        has_outputs = len(self.token_ids) > self._num_prompt_tokens
        if self.sampling.num_prompt_logprobs is None or has_outputs:
            return []
        return self.token_ids[start + 1 : end + 1]

    def last_visible(self, start: int, end: int) -> list[int]:
        given = self._mask_offsets[start:end]
        return [*given, *range(start + len(given), end)]

    def sample_spec(self, drafts: Sequence[int]) -> SampleSpec:
        """How to sample the token that follows the committed ones and then `drafts`."""
        sampling = self.sampling
        position = len(self.token_ids) + len(drafts)
        num_logprobs = -1 if sampling.num_logprobs is None else sampling.num_logprobs
        if sampling.thinking_limit and self._must_stop_thinking(sampling.thinking_limit, drafts):
            edits = only(sampling.thinking_limit.end_token_id)
            return SampleSpec(num_logprobs=num_logprobs, edits=edits)
        may_stop = position - self._num_prompt_tokens >= sampling.min_tokens
        mask = self.grammar and self.grammar.mask_after(drafts)
        return SampleSpec(
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.top_k,
            noise_key(sampling.seed, sampling.choice, position) if sampling.temperature else 0,
            num_logprobs,
            self._editor.edits(drafts, may_stop or bool(mask and mask.must_stop)),
            mask.allowed if mask else sampling.allowed,
        )

    def sample_spec_at(self, depth: int) -> SampleSpec:
        """For a drafter that guesses `depth` tokens ahead, without knowing those between."""
        spec, sampling = self.sample_spec(()), self.sampling
        if not depth:
            return spec
        key = noise_key(sampling.seed, sampling.choice, len(self.token_ids) + depth)
        return spec._replace(noise_key=key, allowed=sampling.allowed)

    def _must_stop_thinking(self, limit: ThinkingLimit, drafts: Sequence[int]) -> bool:
        first = self._num_prompt_tokens
        if len(self.token_ids) + len(drafts) - first < limit.max_tokens + (not limit.starts_open):
            return False
        outputs = [*self.token_ids[first:], *drafts]
        is_open = limit.starts_open or limit.start_token_id in outputs[:_OPENING_TOKENS]
        if not is_open or limit.end_token_id in outputs:
            return False
        # A grammar first wants any unfinished character completed.
        return not self.grammar or self.grammar.allows(drafts, limit.end_token_id)
