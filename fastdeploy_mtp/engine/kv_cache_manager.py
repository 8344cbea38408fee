"""Gives requests their room in every pool, and finds the prefix that all the pools still hold."""

from collections.abc import Iterable

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.engine.block_manager import BlockManager, SlidingWindowManager
from fastdeploy_mtp.engine.request import RequestState
from fastdeploy_mtp.engine.state_manager import StateManager
from fastdeploy_mtp.ipc.messages import Pools

# A chat template may drop a prompt's last tokens, such as an opened thought, in the next turn.
_UNSETTLED_TOKENS = 8


class KVCacheManager:
    """Layers that cache alike form a group, and share one block table or state number."""

    def __init__(self, config: EngineConfig, pools: Pools, step_tokens: int) -> None:
        self._block_size = config.block_size
        self._enable_prefix_caching = config.enable_prefix_caching
        self._full = BlockManager(pools.blocks, config)
        self._paged = [self._full]
        if pools.window:
            self._paged.append(
                SlidingWindowManager(pools.window_blocks, config, pools.window, step_tokens)
            )
        self.groups: list[BlockManager | StateManager] = [*self._paged]
        if pools.states:
            self.groups.append(StateManager(pools.states, config.block_size))

    @property
    def num_used_blocks(self) -> int:
        """As if the pool for full attention were as full as the fullest."""
        pools, size = (group.pool for group in self.groups), self._full.pool.num_blocks
        return max(-(-pool.num_used * size // pool.num_blocks) for pool in pools)

    def awaits_prefix(self, state: RequestState, running: Iterable[RequestState]) -> bool:
        """Whether another request is about to compute the first block that this one lacks.

        One with a lower priority or far more to do does not count, as its turn may come much later.
        """
        size = self._block_size
        others = [
            each for each in running if each.num_uncomputed > 1 and each.rank[0] <= state.rank[0]
        ]
        if not (others and self._enable_prefix_caching) or state.is_scoring_prompt:
            return False
        hit = self._full.longest_hit(state, len(state.token_ids) // size)
        key, most = state.block_key(hit), 2 * (len(state.token_ids) - hit * size)
        return key is not None and any(
            each.num_computed < (hit + 1) * size
            and each.num_uncomputed <= most
            and each.block_key(hit) == key
            for each in others
        )

    def admit(self, state: RequestState) -> bool:
        """Gives it room to prefill and skips the cached tokens, or else changes nothing."""
        most = 0 if state.is_scoring_prompt else len(state.token_ids) // self._block_size
        shared = self._full.longest_hit(state, most)
        hit = self._common_hit(state, shared)
        if not all(group.can_admit(state, hit) for group in self.groups):
            return False
        state.likely_hits = self._likely_hits(state, shared) if self._enable_prefix_caching else []
        for group in self.groups:
            group.admit(state, hit)
        state.num_computed = hit * self._block_size
        return True

    def allocate_slots(self, state: RequestState, num_tokens: int) -> int:
        """Takes blocks until `num_tokens` fit or none is free. Returns how many of them fit."""
        for group in self._paged:
            num_tokens = group.allocate_slots(state, num_tokens)
        return num_tokens

    def has_draft_blocks(self, state: RequestState) -> bool:
        return any(group.has_draft_blocks(state) for group in self._paged)

    def free_draft_blocks(self, state: RequestState) -> None:
        for group in self._paged:
            group.free_draft_blocks(state)

    def advance(self, state: RequestState, start: int) -> None:
        """The tokens from `start` on have been computed."""
        for group in self.groups:
            group.advance(state, start)

    def free(self, state: RequestState) -> None:
        for group in self.groups:
            group.free(state)
        state.num_computed = 0

    def reset_prefix_cache(self) -> None:
        for group in self.groups:
            group.pool.forget_prefixes()

    def _likely_hits(self, state: RequestState, shared_blocks: int) -> list[int]:
        """Where the request leaves the text of earlier ones, and the end of its prompt."""
        settled = (len(state.request.prompt_token_ids) - _UNSETTLED_TOKENS) // self._block_size
        lengths = {blocks * self._block_size for blocks in (shared_blocks, settled) if blocks > 0}
        return sorted(each for each in lengths if state.cut_at_or_before(each) == each)

    def _common_hit(self, state: RequestState, hit: int) -> int:
        """A length that one group can go on from may not suit the next, so this goes round."""
        while True:
            shorter = state.cut_at_or_before(hit * self._block_size) // self._block_size
            for group in self.groups[1:]:
                shorter = group.longest_hit(state, shorter)
            if shorter == hit:
                return hit
            hit = shorter
