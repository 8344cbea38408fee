"""The blocks of one group of attention layers: those that see every token, or a sliding window."""

from collections.abc import Callable
from operator import attrgetter

from fastdeploy_mtp.block_pool import BlockPool
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.engine.request import BlockTable, RequestState


class BlockManager:
    table_of: Callable[[RequestState], BlockTable] = attrgetter("blocks")

    def __init__(self, num_blocks: int, config: EngineConfig) -> None:
        self.pool, self._block_size = BlockPool(num_blocks), config.block_size
        self._enable_prefix_caching = config.enable_prefix_caching

    def longest_hit(self, state: RequestState, most: int) -> int:
        """The most blocks, up to `most`, after which the request could go on from the cache."""
        count = 0
        while count < most and self._find(state, count) is not None:
            count += 1
        return count

    def can_admit(self, state: RequestState, hit: int) -> bool:
        needed = self._blocks_for(self._reserved_tokens(state, hit)) - hit
        return needed + self.pool.count_idle(self._cached(state, hit)) <= self.pool.num_free

    def admit(self, state: RequestState, hit: int) -> None:
        table = self.table_of(state)
        self.pool.share(cached := self._cached(state, hit))
        table.first_held = hit - len(cached)
        table.ids = [0] * table.first_held + cached
        self.allocate_slots(state, self._reserved_tokens(state, hit))

    def allocate_slots(self, state: RequestState, num_tokens: int) -> int:
        ids = self.table_of(state).ids
        taken = min(self._blocks_for(num_tokens) - len(ids), self.pool.num_free)
        ids.extend(self.pool.allocate() for _ in range(taken))
        return min(num_tokens, len(ids) * self._block_size)

    def has_draft_blocks(self, state: RequestState) -> bool:
        return len(self.table_of(state).ids) > self._blocks_for(len(state.token_ids))

    def free_draft_blocks(self, state: RequestState) -> None:
        if self.has_draft_blocks(state):
            ids, needed = self.table_of(state).ids, self._blocks_for(len(state.token_ids))
            self.pool.release(ids[needed:])
            del ids[needed:]

    def advance(self, state: RequestState, start: int) -> None:
        """Adds to the prefix cache the blocks that the tokens from `start` on have filled."""
        for index in range(start // self._block_size, state.num_computed // self._block_size):
            if self._enable_prefix_caching and (key := state.block_key(index)):
                self.pool.publish(self.table_of(state).ids[index], key)

    def free(self, state: RequestState) -> None:
        table = self.table_of(state)
        self.pool.release(table.ids[table.first_held :])
        table.ids, table.first_held = [], 0

    def _first_seen(self, position: int) -> int:
        """The first block that the token at `position` needs."""
        return 0

    def _reserved_tokens(self, state: RequestState, hit: int) -> int:
        return len(state.token_ids)

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _find(self, state: RequestState, index: int) -> int | None:
        return self.pool.find(key) if (key := state.block_key(index)) else None

    def _cached(self, state: RequestState, hit: int) -> list[int]:
        indices = range(self._first_seen(hit * self._block_size), hit)
        return [block for index in indices if (block := self._find(state, index)) is not None]


class SlidingWindowManager(BlockManager):
    table_of = attrgetter("window_blocks")

    def __init__(
        self, num_blocks: int, config: EngineConfig, window: int, step_tokens: int
    ) -> None:
        super().__init__(num_blocks, config)
        self._window, self._step_tokens = window, step_tokens

    def advance(self, state: RequestState, start: int) -> None:
        """Blocks that no hit is likely to need must not push out other chats' last windows."""
        super().advance(state, start)
        table, size = self.table_of(state), self._block_size
        for index in range(table.first_held, self._first_seen(state.num_computed)):
            is_needed = any(
                self._first_seen(end) <= index < end // size for end in state.likely_hits
            )
            self.pool.release([table.ids[index]], evict_first=not is_needed)
            table.first_held = index + 1

    def longest_hit(self, state: RequestState, most: int) -> int:
        hit = index = most
        while index > self._first_seen(hit * self._block_size):
            index -= 1
            if self._find(state, index) is None:
                hit = index
        return hit

    def _first_seen(self, position: int) -> int:
        # One key more than the token's own window, which Gemma's assistant reads.
        return max(0, position - self._window - 1) // self._block_size

    def _reserved_tokens(self, state: RequestState, hit: int) -> int:
        """A window and a step. Later steps get the blocks that earlier ones give back."""
        first = self._first_seen(hit * self._block_size)
        most = (first + 1) * self._block_size + self._window + self._step_tokens
        return min(len(state.token_ids), most)
