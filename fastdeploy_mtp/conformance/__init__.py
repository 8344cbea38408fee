"""Checks any back end against NumPy. It needs neither Paddle nor a model."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from fastdeploy_mtp.backend import Backend
from fastdeploy_mtp.conformance import (
    attention,
    blocks,
    bookkeeping,
    experts,
    kv_cache,
    latent,
    layers,
    recurrent,
    sampling,
    vision,
)
from fastdeploy_mtp.conformance.support import Check
from fastdeploy_mtp.errors import InputError

CHECKS = [
    *layers.CHECKS,
    *blocks.CHECKS,
    *experts.CHECKS,
    *kv_cache.CHECKS,
    *attention.CHECKS,
    *latent.CHECKS,
    *recurrent.CHECKS,
    *vision.CHECKS,
    *sampling.CHECKS,
    *bookkeeping.CHECKS,
]


class Outcome(NamedTuple):
    name: str
    status: Literal["ok", "FAILED", "skipped"]
    seconds: float
    reason: str = ""


def reason_to_skip(backend: Backend, check: Check) -> str | None:
    if check.is_exactness and not backend.exact:
        return "this back end does not promise exactness"
    try:
        backend.kv_block_bytes(kv_cache.SOME_SHAPE, check.kv_type)
    except InputError as error:
        return str(error)
    return None


def run_checks(backend: Backend, checks: Iterable[Check] = CHECKS) -> Iterator[Outcome]:
    for check in checks:
        started = time.perf_counter()
        if reason := reason_to_skip(backend, check):
            yield Outcome(check.name, "skipped", 0, reason)
            continue
        try:
            check.run(backend)
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        yield Outcome(
            check.name, "FAILED" if reason else "ok", time.perf_counter() - started, reason or ""
        )


def print_table(backend: Backend, checks: Iterable[Check] = CHECKS) -> bool:
    """Says whether no check failed."""
    width, outcomes = max(len(check.name) for check in CHECKS), []
    promise = "promises" if backend.exact else "does not promise"
    print(f"{backend.description} {promise} exactness.")
    for each in run_checks(backend, checks):
        row = f"{each.name:<{width}}  {each.status:<7} {each.seconds:5.1f} s  {each.reason}"
        print(row.rstrip(), flush=True)
        outcomes.append(each.status)
    print(
        ", ".join(f"{outcomes.count(each)} {each.lower()}" for each in ("ok", "FAILED", "skipped"))
    )
    return "FAILED" not in outcomes
