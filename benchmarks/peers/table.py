"""The rows of the comparison: what each reads from the measurements, and its target."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.peers import alone, races
from benchmarks.peers.peer_flags import FLAGS
from benchmarks.peers.setting import (
    BF16,
    MOE,
    QWEN_4B,
    SMALL,
    SMOL_1_7B,
    SMOL_3B,
    SMOL_135M,
    SMOL_360M,
    WINT4,
    WINT8,
    Model,
    Setting,
    Weights,
)
from benchmarks.peers.turns import LIMIT, OURS, Sample, Series
from fastdeploy_mtp.config import INT8

Phase = Literal["decode", "prefill"]
_SMALL_CACHES = [INT8, *(each.small_cache for each in FLAGS.values() if each.small_cache)]


def _has_small_cache(series: Series) -> bool:
    return series.engine != LIMIT and any(flags in series.settings for flags in _SMALL_CACHES)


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
    is_met: bool | None = None


def compare(series: Iterable[Series], phase: Phase) -> Outcome:
    samples = [(each.engine, [getattr(run, phase) for run in each.runs]) for each in series]
    best = dict(sorted(samples, key=lambda pair: _speed(pair[1])))
    speeds = {engine: _speed(own) for engine, own in best.items()}
    share = speeds[OURS] / speeds.pop(LIMIT) if LIMIT in speeds else None
    peer = max((each for each in speeds if each != OURS), key=speeds.__getitem__)
    ours, theirs = _p99(best[OURS]), _p99(best[peer])
    waits = (ours, theirs) if ours and theirs else None
    return Outcome(speeds, peer, speeds[OURS] / speeds[peer], share, waits)


class Comparison(NamedTuple):
    phase: Phase
    title: str
    race: Callable[[Setting], list[Series]]
    ratio: float | None = None
    share: float | None = None  # It will do in place of the ratio, unless both are needed.
    needs_both: bool = False
    weights: tuple[Weights, ...] = (BF16, WINT8)
    takes: Callable[[Series], bool] = lambda _: True
    models: tuple[Model, ...] = SMALL
    bounds_wait: bool = False  # Our p99 for the first token must be no worse than the peer's.

    @property
    def target(self) -> str:
        if self.share and not self.ratio:
            return f"{self.share:.0%}"
        share = f" {'and' if self.needs_both else 'or'} {self.share:.0%}" if self.share else ""
        wait = " and no worse p99" * self.bounds_wait
        return f"{self.ratio:g}x{share}{wait}" if self.ratio else "none"

    def judge(self, series: list[Series]) -> Outcome:
        outcome = compare(filter(self.takes, series), self.phase)
        is_met, waits = None, outcome.p99_waits
        pairs = (outcome.ratio, self.ratio), (outcome.share or 0, self.share)
        if reached := [value >= least for value, least in pairs if least]:
            is_met = all(reached) if self.needs_both else any(reached)
            if self.bounds_wait:
                is_met &= waits is not None and waits[0] <= waits[1]
        return outcome._replace(is_met=is_met)


class Bound(NamedTuple):
    title: str
    measure: Callable[[Setting], list[float]]
    most: float
    form: str
    weights: tuple[Weights, ...] = (BF16, WINT8)
    models: tuple[Model, ...] = SMALL

    def judge(self, values: list[float]) -> tuple[float, bool]:
        return (median := statistics.median(values)), median <= self.most


def _is_engine(series: Series) -> bool:
    return series.engine != LIMIT


def _has_wide_cache(series: Series) -> bool:
    return not _has_small_cache(series)


def _is_c8_or_not_ours(series: Series) -> bool:
    return series.engine != OURS or _has_small_cache(series)


_decode, _prefill = partial(Comparison, "decode"), partial(Comparison, "prefill")
_LARGE, _QUANTIZED = (SMOL_3B, QWEN_4B, MOE), (WINT8, WINT4)
_large_decode = partial(_decode, weights=_QUANTIZED, models=_LARGE)
_large_prefill = partial(_prefill, weights=_QUANTIZED, models=_LARGE, ratio=1.6, share=0.7)
COMPARISONS = [
    _large_decode(
        "Decode with speculation", races.speculation, ratio=1.8, models=(SMOL_1_7B, SMOL_3B)
    ),
    _large_decode("Decode", races.one_stream, ratio=1.2, share=0.9),
    _large_prefill("Prefill 512", races.short_prompt),
    _large_decode("Decode, 16 streams", races.many_streams, ratio=1.6),
    _large_prefill("Prefill 4,096", races.long_prompt, takes=_has_wide_cache),
    _large_decode(
        "Decode at 4,096, int8 KV", races.long_prompt, share=0.85, takes=_is_c8_or_not_ours
    ),
    _decode("Decode", races.one_stream, ratio=1.1, share=0.9),
    _decode("Decode", races.one_stream, ratio=1, weights=(WINT4,), takes=_is_engine),
    _decode("Decode with speculation", races.speculation, ratio=2, weights=(BF16,)),
    _decode("Decode with speculation", races.speculation, ratio=1.8, weights=(WINT8,)),
    _prefill("Prefill 512", races.short_prompt, ratio=1.2, share=0.85),
    _prefill("Prefill 4,096", races.long_prompt, ratio=1.2, share=0.85, takes=_has_wide_cache),
    _prefill("Prefill 4,096, int8 KV", races.long_prompt, takes=_is_c8_or_not_ours),
    _decode("Decode, 16 streams", races.many_streams, ratio=1.3),
    _decode(
        "Decode at 4,096, int8 KV",
        races.long_prompt,
        ratio=1.1,
        share=0.8,
        needs_both=True,
        takes=_is_c8_or_not_ours,
    ),
    _decode("HTTP, 16 clients", races.clients, ratio=1.5, bounds_wait=True),
    _prefill("AVX2 prefill 512", races.avx2, ratio=1),
    _decode("AVX2 decode at 512", races.avx2, ratio=1),
    _prefill("Prefill 512, against transformers", races.transformers, weights=(BF16,)),
    _decode("Decode at 512, against transformers", races.transformers, weights=(BF16,)),
]
BOUNDS = [
    Bound("A 4-token step over a 1-token step", alone.four_rows, 1.15, "{:.2f}x"),
    Bound(
        "A 4-token step over a 1-token step", alone.four_rows, 1.25, "{:.2f}x", (WINT8,), (QWEN_4B,)
    ),
    Bound("Time outside kernels", alone.outside_kernels, 0.1, "{:.1%}", (WINT8,), (SMOL_135M,)),
    Bound("Start to first token", alone.start, 5, "{:.1f} s", models=(SMOL_360M,)),
    Bound("Start to first token", alone.start, 10, "{:.1f} s", (WINT8,), (QWEN_4B,)),
    Bound(
        "The same, from the second start", alone.later_start, 4, "{:.1f} s", (WINT8,), (QWEN_4B,)
    ),
]
