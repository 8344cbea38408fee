"""Requests in the order in which they are served: by priority, and then by arrival."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import attrgetter

from fastdeploy_mtp.engine.request import RequestState

_RANK = attrgetter("rank")


class RequestQueue:
    def __init__(self) -> None:
        self._by_id: dict[int, RequestState] = {}
        self._in_order: list[RequestState] = []

    def __len__(self) -> int:
        return len(self._in_order)

    def __iter__(self) -> Iterator[RequestState]:
        return iter(self._in_order)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._by_id

    def __getitem__(self, request_id: int) -> RequestState:
        return self._by_id[request_id]

    @property
    def last(self) -> RequestState:
        return self._in_order[-1]

    def add(self, state: RequestState) -> None:
        self._by_id[state.request.request_id] = state
        insort(self._in_order, state, key=_RANK)

    def pop(self, request_id: int) -> RequestState:
        state = self._by_id.pop(request_id)
        del self._in_order[bisect_left(self._in_order, state.rank, key=_RANK)]
        return state


class FairQueue:
    """Groups take turns, so that one with many requests does not keep the others waiting."""

    def __init__(self) -> None:
        self._by_id: dict[int, RequestState] = {}
        self._groups: dict[int, RequestQueue] = {}
        self._firsts = RequestQueue()

    def __len__(self) -> int:
        return len(self._by_id)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._by_id

    def groups_in_turn(self, seats: Mapping[int, int]) -> Iterator[RequestQueue]:
        """By priority, then by the seats that the group holds, and then by arrival."""
        for _, equals in groupby(self._firsts, lambda each: each.rank[0]):
            seated = []
            for state in equals:
                if seats.get(state.group_id):
                    seated.append(state.group_id)
                else:
                    yield self._groups[state.group_id]
            yield from map(self._groups.__getitem__, sorted(seated, key=seats.__getitem__))

    def add(self, state: RequestState) -> None:
        self._by_id[state.request.request_id] = state
        (group := self._take_group(state)).add(state)
        self._put_group(state, group)

    def pop(self, request_id: int) -> RequestState:
        (group := self._take_group(state := self._by_id.pop(request_id))).pop(request_id)
        self._put_group(state, group)
        return state

    def _take_group(self, member: RequestState) -> RequestQueue:
        if group := self._groups.pop(member.group_id, None):
            self._firsts.pop(next(iter(group)).request.request_id)
        return group or RequestQueue()

    def _put_group(self, member: RequestState, group: RequestQueue) -> None:
        if group:
            self._groups[member.group_id] = group
            self._firsts.add(next(iter(group)))
