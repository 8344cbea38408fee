"""How long a pass takes: timed at start-up, and corrected by every pass after that."""

from bisect import bisect_right
from collections.abc import Mapping
from math import exp, log
from typing import NamedTuple

import numpy as np

# An interrupted pass can take many times too long, and must not count for more than a slow one.
_LARGEST_ERROR = 0.3
_DRIFT_RATE = 0.2
_FIRST_RATE, _SETTLED_RATE = 0.25, 0.03
_PASSES_PER_TABLE = 8
# With fewer rows, the kernels' tiles show as steps in the cost.
_SMOOTH_FROM_ROWS = 24
# A cost that is too high is never run, so never corrected. Under light load such costs fade.
_LIGHT_LOAD = 4
_FADING, _VISITS_KEPT = 0.997, 0.9


class Work(NamedTuple):
    rows: int
    row_keys: int  # summed over rows: attention's arithmetic
    cached_keys: int  # summed over sequences: attention's memory traffic


def row_counts(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, ending at `most`."""
    counts = {
        min(most, factor << shift) for factor in (1, 3) for shift in range(most.bit_length() + 1)
    }
    return sorted(counts)


class PassCost:
    """Piecewise linear in the rows, plus attention. Seconds are as they were at start-up."""

    def __init__(
        self,
        seconds_by_rows: Mapping[int, float],
        per_row_key: float,
        max_rows: int,
        is_convex: bool = True,
    ) -> None:
        """It is not convex with experts: the first rows wake new ones, which later rows share."""
        self.per_row_key = self.per_cached_key = per_row_key
        self._is_convex = is_convex
        self._counts = row_counts(max(2, max_rows))
        self._seconds = _smooth(seconds_by_rows, self._counts, is_convex)
        self._visits = [0.0] * len(self._counts)
        self._passes = 0
        self.by_rows: list[float] = []
        self._tabulate()

    def of_rows(self, rows: int) -> float:
        table = self.by_rows
        if rows < len(table):
            return table[rows]
        return table[-1] + (rows + 1 - len(table)) * (table[-1] - table[-2])

    def of(self, work: Work) -> float:
        keys = work.row_keys * self.per_row_key + work.cached_keys * self.per_cached_key
        return self.of_rows(work.rows) + keys

    def observe(self, work: Work, seconds: float) -> float:
        """Each term takes its share of the error, which is returned as a logarithm."""
        expected = self.of(work)
        error = max(-_LARGEST_ERROR, min(_LARGEST_ERROR, log(seconds / expected)))
        step = _SETTLED_RATE * error / expected
        self.per_row_key *= exp(step * work.row_keys * self.per_row_key)
        self.per_cached_key *= exp(step * work.cached_keys * self.per_cached_key)

        counts = self._counts
        upper = min(bisect_right(counts, work.rows), len(counts) - 1)
        along = min(1.0, (work.rows - counts[upper - 1]) / (counts[upper] - counts[upper - 1]))
        for knot, share in ((upper - 1, 1 - along), (upper, along)):
            self._visits[knot] += share
            rate = max(_SETTLED_RATE, 1 / (1 / _FIRST_RATE + self._visits[knot]))
            self._seconds[knot] *= exp(rate * share * error * self._seconds[knot] / expected)
        if self._is_convex and counts[upper - 1] >= _SMOOTH_FROM_ROWS:
            self._keep_slope_after(upper - 1)
        self._count_pass()
        return error

    def fade(self, above_rows: int) -> None:
        """Lowers what more rows are thought to add, and makes their next timing count for more."""
        base = self.of_rows(above_rows)
        for knot in range(bisect_right(self._counts, above_rows), len(self._counts)):
            self._seconds[knot] = base + (self._seconds[knot] - base) * _FADING
            self._visits[knot] *= _VISITS_KEPT
        self._count_pass()

    def _keep_slope_after(self, knot: int) -> None:
        """Under heavy load few steps reach the next count, and further rows would look cheap."""
        counts, seconds = self._counts, self._seconds
        slope = _slope((counts[knot - 2], seconds[knot - 2]), (counts[knot], seconds[knot]))
        least = seconds[knot] + slope * (counts[knot + 1] - counts[knot])
        seconds[knot + 1] = max(seconds[knot + 1], least)

    def _count_pass(self) -> None:
        self._passes += 1
        if self._passes % _PASSES_PER_TABLE == 0:
            self._tabulate()

    def _tabulate(self) -> None:
        """More rows never take less time, nor more time for each. This also carries what was
        learnt to the counts that have not been run."""
        counts, seconds = self._counts, self._seconds
        anchor = max(range(len(counts)), key=self._visits.__getitem__)
        for knot in range(anchor + 1, len(counts)):
            most = seconds[knot - 1] * counts[knot] / counts[knot - 1]
            seconds[knot] = min(max(seconds[knot], seconds[knot - 1] * 1.005), most)
        for knot in reversed(range(anchor)):
            least = seconds[knot + 1] * counts[knot] / counts[knot + 1]
            seconds[knot] = max(min(seconds[knot], seconds[knot + 1] / 1.005), least)
        self.by_rows = np.interp(np.arange(counts[-1] + 1), [0, *counts], [0, *seconds]).tolist()


class StepCosts:
    def __init__(self, target: PassCost, head: PassCost | None) -> None:
        self.target, self.head = target, head
        self._drift = 1.0  # The machine's speed changes far faster than the shape of its costs.

    def observe_target(self, work: Work, seconds: float) -> None:
        self._drift *= exp(_DRIFT_RATE * self.target.observe(work, seconds / self._drift))

    def note_unused(self, decoding_rows: int, had_drafts: bool, ran_head: bool) -> None:
        if decoding_rows > _LIGHT_LOAD:
            return
        if not had_drafts:
            self.target.fade(decoding_rows)
        if self.head and not ran_head:
            self.head.fade(0)

    def observe_head(self, work: Work, seconds: float) -> None:
        if self.head:
            self.head.observe(work, seconds / self._drift)


def _smooth(measured: Mapping[int, float], counts: list[int], is_convex: bool) -> list[float]:
    """Noise only adds time, so the lowest curve is kept, and extended in a straight line."""
    hull: list[tuple[int, float]] = []
    for rows in sorted(measured):
        point = rows, min(seconds for each, seconds in measured.items() if each >= rows)
        while is_convex and len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-2], point):
            hull.pop()
        hull.append(point)
    last_rows, last_seconds = hull[-1]
    slope = _slope(hull[-2], hull[-1]) if len(hull) > 1 else last_seconds / last_rows
    hull.append((counts[-1] + last_rows, last_seconds + counts[-1] * slope))
    return np.interp(counts, [rows for rows, _ in hull], [seconds for _, seconds in hull]).tolist()


def _slope(first: tuple[int, float], second: tuple[int, float]) -> float:
    return (second[1] - first[1]) / (second[0] - first[0])
