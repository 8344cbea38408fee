"""Shares one step's budget among the prompts that are running."""

from collections.abc import Sequence

from fastdeploy_mtp.engine.encoder_cache_manager import EncoderCacheManager
from fastdeploy_mtp.engine.kv_cache_manager import KVCacheManager
from fastdeploy_mtp.engine.pacing import work_per_token
from fastdeploy_mtp.engine.request import RequestState

_SHARE_OF_THE_OLDEST = 0.25


class Chunks:
    def __init__(
        self, kv_cache: KVCacheManager, encoder_cache: EncoderCacheManager, tokens: int, work: float
    ) -> None:
        self.sizes: dict[RequestState, int] = {}
        self.tokens_promised = 0
        """For the next step: a bidirectional block that did not fit this one."""
        self._kv_cache, self._encoder_cache = kv_cache, encoder_cache
        self._tokens, self._work = tokens, work

    @property
    def has_room(self) -> bool:
        return self._tokens > 0 and self._work >= 1 and not self.tokens_promised

    def share_among(self, prompts: Sequence[RequestState]) -> None:
        """The oldest gets a part, so that none starves. The rest goes to the shortest first."""
        ready = [each for each in prompts if self._goal(each) > each.num_planned]
        if ready:
            self.grow(min(ready, key=lambda each: each.rank[1]), _SHARE_OF_THE_OLDEST)
        for state in sorted(ready, key=lambda s: (s.rank[0], len(s.token_ids) - s.num_planned)):
            self.grow(state)

    def grow(self, state: RequestState, share: float = 1.0) -> None:
        """The step's first chunk gets at least one token or one bidirectional block."""
        start = state.num_planned + self.sizes.get(state, 0)
        allowed = int(share * min(self._tokens, self._work / work_per_token(start)))
        if (goal := self._goal(state)) <= start:
            return
        if not (self.sizes or self.tokens_promised):
            least = state.cut_at_or_after(start + 1) - start
            if least > self._tokens:
                self.tokens_promised = least
                return
            allowed = max(allowed, least)
        room = self._kv_cache.allocate_slots(state, min(start + allowed, goal))
        if (size := state.cut_at_or_before(room) - start) > 0:
            self.sizes[state] = self.sizes.get(state, 0) + size
            self._tokens -= size
            self._work = max(0.0, self._work - size * work_per_token(start))

    def _goal(self, state: RequestState) -> int:
        """A chunk ends at a snapshot, and before an image that is not encoded yet."""
        goal = state.snapshot_lengths[0] if state.snapshot_lengths else len(state.token_ids)
        return min(goal, self._encoder_cache.ready_length(state))
