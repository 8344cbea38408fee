"""What a long prompt, a large `n` and silent connections cost other clients of a server.

Targets: a short request's first token within 1 s, an open stream's gaps under 0.4 s, the long
prompt within 1.25x of its time alone, and under 10% lost to 2,000 silent connections.
"""

import argparse
import contextlib
import json
import random
import resource
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from typing import Any
from urllib.parse import urlsplit

import httpx

from benchmarks.local_server import local_server

_LONG, _SILENT = 5000, 2000
_HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_STREAM = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "seed": 0}


def seconds_for(url: str, route: str, body: dict[str, Any]) -> float:
    started = time.perf_counter()
    fresh = {"cache_salt": str(random.random())}
    httpx.post(f"{url}/v1/{route}", json=body | fresh, timeout=600).raise_for_status()
    return time.perf_counter() - started


def arrivals(url: str, body: dict[str, Any]) -> Iterator[float]:
    with httpx.stream("POST", f"{url}/v1/completions", json=body | {"stream": True}) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {") and json.loads(line[6:])["choices"]:
                yield time.perf_counter()


def long_prompt(url: str, pool: ThreadPoolExecutor) -> bool:
    body = {"prompt": random.choices(range(100, 20_000), k=_LONG), "max_tokens": 1}

    def ask_while(is_done: Any, every: float) -> list[float]:
        waits = []
        while time.sleep(every) or not is_done():  # type: ignore[func-returns-value]
            waits.append(seconds_for(url, "chat/completions", _HI))
        return waits

    alone = [seconds_for(url, "completions", body)]
    with contextlib.closing(arrivals(url, _STREAM)) as stream:  # type: ignore[type-var]
        times, long = [next(stream)], pool.submit(seconds_for, url, "completions", body)
        while not long.done():
            times.append(next(stream))
    alone.append(seconds_for(url, "completions", body))
    waits = ask_while(pool.submit(seconds_for, url, "completions", body).done, 2.3)
    gap, ratio = max(b - a for a, b in pairwise(times)), long.result() / statistics.mean(alone)
    print(
        f"{_LONG} tokens take {statistics.mean(alone):.1f} s alone and {ratio:.2f}x that beside a "
        f"stream, whose longest gap is {gap:.2f} s. The slowest of {len(waits)} short requests "
        f"beside it takes {max(waits):.2f} s"
    )
    return gap < 0.4 and ratio <= 1.25 and max(waits) <= 1


def many_choices(url: str) -> bool:
    with contextlib.closing(arrivals(url, _STREAM | {"n": 128})) as stream:  # type: ignore[type-var]
        next(stream)
        time.sleep(0.5)
        wait = seconds_for(url, "chat/completions", _HI)
    print(f"Behind n=128, a short request takes {wait:.2f} s")
    return wait <= 1


def silent_connections(url: str) -> bool:
    def speed() -> float:
        times = list(islice(arrivals(url, _STREAM | {"speculative": False}), 150))
        return (len(times) - 1) / (times[-1] - times[0])

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    address, ratios = urlsplit(url), []
    for _ in range(3):
        before = speed()
        with contextlib.ExitStack() as stack:
            for _ in range(_SILENT):
                stack.enter_context(socket.create_connection((address.hostname, address.port or 0)))
            ratios.append(speed() / before)
        time.sleep(1)
    ratio = statistics.median(ratios)
    print(f"Beside {_SILENT} silent connections, a stream has {ratio:.2f}x its speed")
    return ratio > 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    args = parser.parse_args()
    flags = ["--quantization", args.quantization] if args.quantization else []
    with local_server(args.model, *flags) as (url, _), ThreadPoolExecutor() as pool:
        return int(not all([long_prompt(url, pool), silent_connections(url), many_choices(url)]))


if __name__ == "__main__":
    sys.exit(main())
