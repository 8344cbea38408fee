"""`bench serve`: latency and throughput of any OpenAI-compatible server."""

import math
import random
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdeploy_mtp.entrypoints.bench.http_client import Endpoint, Timing
from fastdeploy_mtp.entrypoints.bench.totals import totals
from fastdeploy_mtp.errors import EngineError


@dataclass(frozen=True)
class Traffic:
    path: str
    bodies: Sequence[Mapping[str, Any]]
    max_concurrency: int
    request_rate: float  # per second; infinite sends each as soon as there is room


def warm_up(endpoint: Endpoint, path: str, body: Mapping[str, Any]) -> None:
    if error := endpoint.stream(path, body).error:
        raise EngineError(f"the warm-up request failed: {error}")


def send(endpoint: Endpoint, traffic: Traffic, seed: int) -> tuple[list[Timing], float]:
    """Returns each request's timing, and the seconds that all took."""
    rng, sent = random.Random(seed), []
    started = due = time.perf_counter()
    threads = ThreadPoolExecutor(traffic.max_concurrency)
    try:
        for body in traffic.bodies:
            time.sleep(max(0.0, due - time.perf_counter()))
            sent.append(threads.submit(endpoint.stream, traffic.path, body))
            if traffic.request_rate < math.inf:
                due += rng.expovariate(traffic.request_rate)
        return [each.result() for each in sent], time.perf_counter() - started
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def summarize(
    timings: Sequence[Timing], duration: float, percentiles: Sequence[float]
) -> dict[str, float]:
    """Under the keys of FastDeploy's benchmark_serving.py."""
    done = [each for each in timings if not each.error]
    inputs = sum(each.input_tokens for each in done)
    outputs = sum(each.output_tokens for each in done)
    results = totals(duration, len(done), inputs, outputs) | {"failed": len(timings) - len(done)}
    samples = {
        "ttft": [each.chunk_times[0] for each in done],
        "tpot": [
            (each.seconds - each.chunk_times[0]) / (each.output_tokens - 1)
            for each in done
            if each.output_tokens > 1
        ],
        "itl": [gap for each in done for gap in _gaps_between_tokens(each)],
        "e2el": [each.seconds for each in done],
    }
    for name, seconds in samples.items():
        if seconds:
            values = 1000 * np.array(seconds)
            figures = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
            figures |= {f"p{each:g}": np.percentile(values, each) for each in percentiles}
            results |= {f"{kind}_{name}_ms": float(value) for kind, value in figures.items()}
    return results


def _gaps_between_tokens(timing: Timing) -> list[float]:
    """A token that shares its chunk with the one before it has no wait."""
    gaps = np.diff(timing.chunk_times).tolist()
    return gaps + [0.0] * (timing.output_tokens - 1 - len(gaps))
