"""Decides which waiting requests start, and who must make room for them."""

import time
from collections import Counter
from collections.abc import Container, Iterator
from itertools import islice

from fastdeploy_mtp.engine.encoder_cache_manager import EncoderCacheManager
from fastdeploy_mtp.engine.kv_cache_manager import KVCacheManager
from fastdeploy_mtp.engine.request import RequestState
from fastdeploy_mtp.engine.request_queue import FairQueue, RequestQueue

# A request that lacks blocks lets this many smaller ones by. After that, all wait for it.
_MOST_PASSES = 32
_MOST_TRIES = 8


class Admitter:
    """For one step. A request gets blocks for its whole prompt, so a prefill seldom preempts."""

    def __init__(
        self,
        waiting: FairQueue,
        running: RequestQueue,
        kv_cache: KVCacheManager,
        encoder_cache: EncoderCacheManager,
    ) -> None:
        self.admitted: list[RequestState] = []
        self._waiting, self._running = waiting, running
        self._kv_cache, self._encoder_cache = kv_cache, encoder_cache
        self._awaiting_prefix: set[RequestState] = set()

    def admit(self, num_seats: int, barred_groups: Container[int] = ()) -> RequestState | None:
        if not (self._waiting and num_seats):
            return None
        seats, passed = Counter(each.group_id for each in self._running), list[RequestState]()
        for state in islice(self._candidates(seats, barred_groups, num_seats), _MOST_TRIES):
            if passed and (seats[state.group_id] or state.rank[0] > passed[0].rank[0]):
                continue
            has_seat = len(self._running) < num_seats
            if has_seat and self._kv_cache.admit(state):
                for each in passed:
                    each.times_passed += 1
                return self._start(state)
            if self._make_room(state, seats) or not has_seat or state.times_passed >= _MOST_PASSES:
                break
            passed.append(state)
        return None

    def _candidates(
        self, seats: Counter[int], barred_groups: Container[int], look_ahead: int
    ) -> Iterator[RequestState]:
        """One for each group."""
        for group in self._waiting.groups_in_turn(seats):
            if next(iter(group)).group_id not in barred_groups:
                ready = (
                    each for each in islice(group, look_ahead) if not self._awaits_prefix(each)
                )
                if state := self._encoder_cache.first_to_admit(ready, self._running):
                    yield state

    def _awaits_prefix(self, state: RequestState) -> bool:
        if state not in self._awaiting_prefix and self._kv_cache.awaits_prefix(
            state, self._running
        ):
            self._awaiting_prefix.add(state)
        return state in self._awaiting_prefix

    def _start(self, state: RequestState) -> RequestState:
        self._running.add(self._waiting.pop(state.request.request_id))
        self.admitted.append(state)
        if not state.num_outputs:
            state.num_cached_tokens = state.num_computed
            state.seconds_queued = time.monotonic() - state.arrived
            state.prompt_logprobs = []
        return state

    def _make_room(self, state: RequestState, seats: Counter[int]) -> bool:
        """From a lower priority, or from the group with the most seats if that evens things."""
        own = state.rank[0], seats[state.group_id] + 1
        last = max(
            self._running, key=lambda s: (s.rank[0], seats[s.group_id], s.rank), default=None
        )
        if not last or (last.rank[0], seats[last.group_id]) <= own:
            return False
        last.must_leave = True
        return True
