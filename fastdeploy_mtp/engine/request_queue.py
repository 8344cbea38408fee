"""Requests in the order in which they are served: by priority, and then by arrival."""

from bisect import bisect_left, insort
from collections.abc import Iterator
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
