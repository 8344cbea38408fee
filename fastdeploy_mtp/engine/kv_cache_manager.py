"""Gives requests their KV blocks, and finds the blocks that the prefix cache already holds."""

from fastdeploy_mtp.engine.block_pool import BlockPool
from fastdeploy_mtp.engine.request import RequestState


class KVCacheManager:
    """A request has one block table, which serves every layer and the MTP head."""

    def __init__(self, num_blocks: int, block_size: int, enable_prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size, self._enable_prefix_caching = block_size, enable_prefix_caching

    @property
    def num_used_blocks(self) -> int:
        return self.pool.num_blocks - self.pool.num_free

    def admit(self, state: RequestState) -> bool:
        """Gives it blocks for all its tokens and skips the cached ones, or else changes nothing."""
        cached = [] if state.is_scoring_prompt else self._cached_prefix(state)
        needed = self._blocks_for(len(state.token_ids)) - len(cached)
        if needed + self.pool.count_idle(cached) > self.pool.num_free:
            return False
        self.pool.share(cached)
        state.block_ids = cached
        state.num_computed = len(cached) * self._block_size
        self.allocate_slots(state, len(state.token_ids))
        return True

    def allocate_slots(self, state: RequestState, num_tokens: int) -> int:
        """Takes blocks until `num_tokens` fit or none is free. Returns how many of them fit."""
        missing = self._blocks_for(num_tokens) - len(state.block_ids)
        taken = min(missing, self.pool.num_free)
        state.block_ids.extend(self.pool.allocate() for _ in range(taken))
        return min(num_tokens, len(state.block_ids) * self._block_size)

    def has_draft_blocks(self, state: RequestState) -> bool:
        return len(state.block_ids) > self._blocks_for(len(state.token_ids))

    def free_draft_blocks(self, state: RequestState) -> None:
        if self.has_draft_blocks(state):
            needed = self._blocks_for(len(state.token_ids))
            self.pool.release(state.block_ids[needed:])
            del state.block_ids[needed:]

    def cache_blocks(self, state: RequestState, start: int) -> None:
        """Adds to the prefix cache the blocks that the tokens from `start` on have filled."""
        if self._enable_prefix_caching:
            for index in range(start // self._block_size, state.num_computed // self._block_size):
                if key := state.block_key(index):
                    self.pool.publish(state.block_ids[index], key)

    def free(self, state: RequestState) -> None:
        self.pool.release(state.block_ids)
        state.block_ids = []
        state.num_computed = 0

    def reset_prefix_cache(self) -> None:
        self.pool.forget_prefixes()

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _cached_prefix(self, state: RequestState) -> list[int]:
        blocks: list[int] = []
        while (key := state.block_key(len(blocks))) and (block := self.pool.find(key)) is not None:
            blocks.append(block)
        size = self._block_size
        while state.cut_at_or_before(len(blocks) * size) != len(blocks) * size:
            blocks.pop()
        return blocks
