"""The rows of the comparison: what each reads from the measurements, and its target."""

import statistics
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from fastdeploy_mtp.config import INT8
from peers import alone, races
from peers.peer_flags import FLAGS
from peers.race import LIMIT, OURS, Sample, Series
from peers.setting import BF16, LARGE, SMALL, WINT4, WINT8, Setting, Weights

_SMALL_CACHES = [INT8, *(each.small_cache for each in FLAGS.values() if each.small_cache)]


def _has_small_cache(series: Series) -> bool:
    return any(flags in series.settings for flags in _SMALL_CACHES)


def _speed(samples: list[Sample]) -> float:
    return sum(each.tokens for each in samples) / sum(each.seconds for each in samples)


def _p99(samples: list[Sample]) -> float | None:
    waits = [wait for each in samples for wait in each.first_token_seconds]
    return float(np.percentile(waits, 99)) if waits else None


class Outcome(NamedTuple):
    speeds: dict[str, float]  # of each engine at its best, in tokens/s
    best_peer: str
    ratio: float
    share: float | None  # of the machine's limit
    p99_waits: tuple[float, float] | None  # for the first token: ours and the best peer's
    is_met: bool | None


class Comparison(NamedTuple):
    title: str
    race: Callable[[Setting], list[Series]]
    phase: Literal["prefill", "decode"]
    ratio: float | None
    share: float | None = None  # It will do in place of the ratio, unless both are needed.
    needs_both: bool = False
    weights: tuple[Weights, ...] = (BF16, WINT8)
    takes: Callable[[Series], bool] = lambda _: True
    sizes: tuple[str, ...] = (SMALL, LARGE)

    @property
    def target(self) -> str:
        share = f" {'and' if self.needs_both else 'or'} {self.share:.0%}" if self.share else ""
        return f"{self.ratio:g}x{share}" if self.ratio else "none"

    def judge(self, series: list[Series]) -> Outcome:
        samples = [
            (each.engine, [getattr(run, self.phase) for run in each.runs])
            for each in series
            if self.takes(each)
        ]
        best = dict(sorted(samples, key=lambda pair: _speed(pair[1])))
        speeds = {engine: _speed(own) for engine, own in best.items()}
        share = speeds[OURS] / speeds.pop(LIMIT) if LIMIT in speeds else None
        peer = max((each for each in speeds if each != OURS), key=speeds.__getitem__)
        ratio, ours, theirs = speeds[OURS] / speeds[peer], _p99(best[OURS]), _p99(best[peer])
        waits = (ours, theirs) if ours and theirs else None
        is_met = None
        if self.ratio:
            reached = [ratio >= self.ratio, *([(share or 0) >= self.share] if self.share else [])]
            is_met = all(reached) if self.needs_both else any(reached)
            is_met &= not waits or waits[0] <= waits[1]
        return Outcome(speeds, peer, ratio, share, waits, is_met)


class Bound(NamedTuple):
    title: str
    measure: Callable[[Setting], list[float]]
    most: float
    form: str
    weights: tuple[Weights, ...] = (BF16, WINT8)
    sizes: tuple[str, ...] = (SMALL, LARGE)

    def judge(self, values: list[float]) -> tuple[float, bool]:
        return (median := statistics.median(values)), median <= self.most


COMPARISONS = [
    Comparison("Decode", races.one_stream, "decode", 1.1, 0.9),
    Comparison(
        "Decode",
        races.one_stream,
        "decode",
        1,
        weights=(WINT4,),
        takes=lambda each: each.engine != LIMIT,
    ),
    Comparison("Decode with speculation", races.speculation, "decode", 2, weights=(BF16,)),
    Comparison("Decode with speculation", races.speculation, "decode", 1.8, weights=(WINT8,)),
    Comparison("Prefill 512", races.short_prompt, "prefill", 1.2, 0.85),
    Comparison(
        "Prefill 4,096",
        races.long_prompt,
        "prefill",
        1.2,
        0.85,
        takes=lambda each: not _has_small_cache(each),
    ),
    Comparison("Decode, 16 streams", races.many_streams, "decode", 1.3),
    Comparison(
        "Decode at 4,096, C8",
        races.long_prompt,
        "decode",
        1.1,
        0.8,
        needs_both=True,
        takes=lambda each: each.engine != OURS or _has_small_cache(each),
    ),
    Comparison("HTTP, 16 clients", races.clients, "decode", 1.5),
    Comparison("AVX2 prefill 512", races.avx2, "prefill", 1),
    Comparison("AVX2 decode at 512", races.avx2, "decode", 1),
    Comparison("Prefill 512, transformers", races.transformers, "prefill", None, weights=(BF16,)),
    Comparison("Decode at 512, transformers", races.transformers, "decode", None, weights=(BF16,)),
]
BOUNDS = [
    Bound("A 4-row step over a 1-row step", alone.four_rows, 1.15, "{:.2f}x"),
    Bound("Time outside kernels", alone.outside_kernels, 0.1, "{:.1%}", (WINT8,), (SMALL,)),
    Bound("Start to first token", alone.start, 5, "{:.1f} s", sizes=(LARGE,)),
]
