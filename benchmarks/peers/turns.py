"""Entrants take turns, so that the machine's drift falls on all of them alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

OURS, LIMIT = "fastdeploy-mtp", "limit"


class Sample(Struct, omit_defaults=True):
    tokens: float
    seconds: float
    first_token_seconds: tuple[float, ...] = ()


class Run(Struct, omit_defaults=True):
    """One round of one entrant."""

    prefill: Sample | None = None
    decode: Sample | None = None


class Entrant(NamedTuple):
    engine: str
    settings: str
    measure: Callable[[int], Run]  # takes the round


class Series(Struct):
    engine: str
    settings: str
    runs: list[Run]


def race(entrants: Sequence[Entrant], rounds: int) -> list[Series]:
    series = [Series(each.engine, each.settings, []) for each in entrants]
    for number in range(rounds):
        for entrant, own in list(zip(entrants, series, strict=True))[:: -1 if number % 2 else 1]:
            own.runs.append(entrant.measure(number))
    return series
