"""How long a pass takes: timed at start-up, and corrected by every pass after that."""

from bisect import bisect_right
from collections.abc import Container, Mapping
from math import exp, log
from typing import NamedTuple

import numpy as np

# An interrupted pass can take many times too long, and must not count for more than a slow one.
_LARGEST_ERROR = 0.3
_DRIFT_RATE = 0.2
_FIRST_RATE, _SETTLED_RATE = 0.25, 0.03
_PASSES_PER_TABLE = 8
# With fewer tokens, the kernels' tiles show as steps in the cost.
_SMOOTH_FROM_TOKENS = 24
# A cost that is too high is never run, so never corrected. Under light load such costs fade.
_LIGHT_LOAD = 4
_FADING, _VISITS_KEPT = 0.997, 0.9


class Work(NamedTuple):
    tokens: int
    token_keys: int  # the keys that each token sees, summed over tokens: attention's arithmetic
    cached_keys: int  # the keys in the cache, summed over sequences: attention's memory traffic


def token_counts(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, ending at `most`."""
    counts = {
        min(most, factor << shift) for factor in (1, 3) for shift in range(most.bit_length() + 1)
    }
    return sorted(counts)


class PassCost:
    """Piecewise linear in the tokens, plus attention. Seconds are as they were at start-up."""

    def __init__(
        self,
        seconds_by_tokens: Mapping[int, float],
        per_token_key: float,
        max_tokens: int,
        is_convex: bool = True,
    ) -> None:
        """It is not convex with experts: the first tokens read new ones, and later ones share."""
        self.per_token_key = self.per_cached_key = per_token_key
        self._is_convex = is_convex
        self._counts = token_counts(max(2, max_tokens))
        self._seconds = _smooth(seconds_by_tokens, self._counts, is_convex)
        self._visits = [0.0] * len(self._counts)
        self._passes = 0
        self.by_tokens: list[float] = []
        self._tabulate()

    def of_tokens(self, tokens: int) -> float:
        table = self.by_tokens
        if tokens < len(table):
            return table[tokens]
        return table[-1] + (tokens + 1 - len(table)) * (table[-1] - table[-2])

    def of(self, work: Work) -> float:
        keys = work.token_keys * self.per_token_key + work.cached_keys * self.per_cached_key
        return self.of_tokens(work.tokens) + keys

    def observe(self, work: Work, seconds: float) -> float:
        """Each term takes its share of the error, which is returned as a logarithm."""
        expected = self.of(work)
        error = max(-_LARGEST_ERROR, min(_LARGEST_ERROR, log(seconds / expected)))
        step = _SETTLED_RATE * error / expected
        self.per_token_key *= exp(step * work.token_keys * self.per_token_key)
        self.per_cached_key *= exp(step * work.cached_keys * self.per_cached_key)

        counts = self._counts
        upper = min(bisect_right(counts, work.tokens), len(counts) - 1)
        along = min(1.0, (work.tokens - counts[upper - 1]) / (counts[upper] - counts[upper - 1]))
        for knot, share in ((upper - 1, 1 - along), (upper, along)):
            self._visits[knot] += share
            rate = max(_SETTLED_RATE, 1 / (1 / _FIRST_RATE + self._visits[knot]))
            self._seconds[knot] *= exp(rate * share * error * self._seconds[knot] / expected)
        if self._is_convex and counts[upper - 1] >= _SMOOTH_FROM_TOKENS:
            self._keep_slope_after(upper - 1)
        self._count_pass()
        return error

    def fade(self, above_tokens: int) -> None:
        """Lowers the cost of larger passes, and makes their next timing count for more."""
        base = self.of_tokens(above_tokens)
        for knot in range(bisect_right(self._counts, above_tokens), len(self._counts)):
            self._seconds[knot] = base + (self._seconds[knot] - base) * _FADING
            self._visits[knot] *= _VISITS_KEPT
        self._count_pass()

    def _keep_slope_after(self, knot: int) -> None:
        """Under heavy load few steps reach the next count, and further tokens would look cheap."""
        counts, seconds = self._counts, self._seconds
        slope = _slope((counts[knot - 2], seconds[knot - 2]), (counts[knot], seconds[knot]))
        least = seconds[knot] + slope * (counts[knot + 1] - counts[knot])
        seconds[knot + 1] = max(seconds[knot + 1], least)

    def _count_pass(self) -> None:
        self._passes += 1
        if self._passes % _PASSES_PER_TABLE == 0:
            self._tabulate()

    def _tabulate(self) -> None:
        """More tokens never take less time, nor more time for each. This also carries what was
        learnt to the counts that have not been run."""
        counts, seconds = self._counts, self._seconds
        anchor = max(range(len(counts)), key=self._visits.__getitem__)
        for knot in range(anchor + 1, len(counts)):
            most = seconds[knot - 1] * counts[knot] / counts[knot - 1]
            seconds[knot] = min(max(seconds[knot], seconds[knot - 1] * 1.005), most)
        for knot in reversed(range(anchor)):
            least = seconds[knot + 1] * counts[knot] / counts[knot + 1]
            seconds[knot] = max(min(seconds[knot], seconds[knot + 1] / 1.005), least)
        self.by_tokens = np.interp(np.arange(counts[-1] + 1), [0, *counts], [0, *seconds]).tolist()


class StepCosts:
    """The target's cost, and that of each proposer that runs a model."""

    def __init__(
        self, target: PassCost, proposers: Mapping[int, PassCost], learns: bool = True
    ) -> None:
        self.target, self.proposers = target, proposers
        self.learns = learns
        self._drift = 1.0  # The machine's speed changes far faster than the shape of its costs.

    def observe_target(self, work: Work, seconds: float) -> None:
        if self.learns:
            self._drift *= exp(_DRIFT_RATE * self.target.observe(work, seconds / self._drift))

    def observe_proposer(self, source: int, work: Work, seconds: float) -> None:
        if self.learns:
            self.proposers[source].observe(work, seconds / self._drift)

    def note_unused(self, num_decoding: int, had_drafts: bool, ran: Container[int]) -> None:
        """Lowers the costs that this step did not test. `ran` holds the proposers that it did."""
        if num_decoding > _LIGHT_LOAD or not self.learns:
            return
        if not had_drafts:
            self.target.fade(num_decoding)
        for source, cost in self.proposers.items():
            if source not in ran:
                cost.fade(0)


def _smooth(measured: Mapping[int, float], counts: list[int], is_convex: bool) -> list[float]:
    """Noise only adds time, so the lowest curve is kept, and extended in a straight line."""
    hull: list[tuple[int, float]] = []
    for tokens in sorted(measured):
        point = tokens, min(seconds for each, seconds in measured.items() if each >= tokens)
        while is_convex and len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-2], point):
            hull.pop()
        hull.append(point)
    last_tokens, last_seconds = hull[-1]
    slope = _slope(hull[-2], hull[-1]) if len(hull) > 1 else last_seconds / last_tokens
    hull.append((counts[-1] + last_tokens, last_seconds + counts[-1] * slope))
    return np.interp(
        counts, [tokens for tokens, _ in hull], [seconds for _, seconds in hull]
    ).tolist()


def _slope(first: tuple[int, float], second: tuple[int, float]) -> float:
    return (second[1] - first[1]) / (second[0] - first[0])
