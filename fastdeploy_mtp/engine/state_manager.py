"""The states of recurrent layers: one for each running request, and snapshots for prefix hits.

A state cannot be taken back to an earlier token, so a prefix hit must end where one was kept.
"""

from fastdeploy_mtp.block_pool import BlockPool
from fastdeploy_mtp.engine.request import RequestState
from fastdeploy_mtp.ipc.messages import NO_STATE


class StateManager:
    def __init__(self, num_states: int, block_size: int) -> None:
        self.pool, self._block_size = BlockPool(num_states), block_size
        self._with_snapshots_due: set[RequestState] = set()

    def longest_hit(self, state: RequestState, most: int) -> int:
        return next((hit for hit in range(most, 0, -1) if self._snapshot(state, hit)), 0)

    def can_admit(self, state: RequestState, hit: int) -> bool:
        """It waits for a snapshot of its own prefix that another request is about to leave."""
        is_awaited = not state.is_scoring_prompt and any(
            length > hit * self._block_size and state.prefix_key(length) == other.prefix_key(length)
            for other in self._with_snapshots_due
            for length in other.snapshot_lengths
        )
        needed = 1 + self.pool.count_idle(self._snapshot(state, hit))
        return needed <= self.pool.num_free and not is_awaited

    def admit(self, state: RequestState, hit: int) -> None:
        self.pool.share(snapshot := self._snapshot(state, hit))
        [state.source_state] = snapshot or [NO_STATE]
        state.recurrent_state = self.pool.allocate()
        state.snapshot_lengths = [end for end in state.likely_hits if end > hit * self._block_size]
        if state.snapshot_lengths:
            self._with_snapshots_due.add(state)

    def advance(self, state: RequestState, start: int) -> None:
        """Nothing is copied for a snapshot: the request goes on from it, into another state."""
        if state.source_state not in (NO_STATE, state.recurrent_state):
            self.pool.release([state.source_state])
        state.source_state = state.recurrent_state
        if state.snapshot_lengths[:1] != [state.num_computed]:
            return
        key = state.prefix_key(state.snapshot_lengths.pop(0))
        if not state.snapshot_lengths:
            self._with_snapshots_due.remove(state)
        if key and self.pool.num_free and self.pool.find(key) is None:
            self.pool.publish(state.recurrent_state, key)
            state.recurrent_state = self.pool.allocate()

    def free(self, state: RequestState) -> None:
        self.pool.release(list({state.source_state, state.recurrent_state} - {NO_STATE}))
        state.source_state = state.recurrent_state = NO_STATE
        state.snapshot_lengths = []
        self._with_snapshots_due.discard(state)

    def _snapshot(self, state: RequestState, hit: int) -> list[int]:
        """The one after `hit` blocks, or none."""
        key = state.block_key(hit - 1) if hit else None
        return [found] if key and (found := self.pool.find(key)) is not None else []
