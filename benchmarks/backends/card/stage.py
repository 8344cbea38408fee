"""Runs one stage of the card run, and prints a line of JSON for each result as it comes."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.backends.card import engine, kernels, on_torch
from fastdeploy_mtp import conformance


def build() -> Iterator[dict[str, Any]]:
    on_torch.build_ops()
    backend = on_torch.create_backend()
    yield {"name": backend.description, "tiles_agree": not backend.has_one_tile}


def conform(shard: str, shards: str) -> Iterator[dict[str, Any]]:
    checks = conformance.CHECKS[int(shard) :: int(shards)]
    for each in conformance.run_checks(on_torch.create_backend(), checks):
        yield each._asdict() | {"ok": each.status != "FAILED"}


STAGES: dict[str, Any] = {
    "build": build,
    "conformance": conform,
    "exactness": engine.exactness,
    "speed": engine.speed,
    "kernels": kernels.speeds,
}

if __name__ == "__main__":
    for result in STAGES[sys.argv[1]](*sys.argv[2:]):
        print(json.dumps(result), flush=True)
