"""Streaming over HTTP against the offline class, at 1 and 16 streams. Target: 0.9x.

Both answer the same prompts in turns, with no prefix cache. The client shares the machine.
"""

import argparse
import math
import sys

from benchmarks.local_server import local_server
from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.entrypoints.bench import offline, serve
from fastdeploy_mtp.entrypoints.bench.http_client import Endpoint
from fastdeploy_mtp.entrypoints.bench.workload import load_prompts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization")
    args = parser.parse_args()

    prompts, params = load_prompts(None, None), SamplingParams(temperature=0, max_tokens=96)
    shared = {"temperature": 0, "max_tokens": params.max_tokens, "stream": True}
    flags = ["--quantization", args.quantization] if args.quantization else []
    ratios = []
    with (
        local_server(args.model, "--no-enable-prefix-caching", *flags) as (url, _),
        LLM(args.model, quantization=args.quantization, enable_prefix_caching=False) as llm,
    ):
        endpoint = Endpoint(url, None, 600)
        for streams, turns in ((1, [[prompt] for prompt in prompts]), (16, [prompts] * 4)):
            offline_seconds = http_seconds = tokens = 0.0
            for turn in turns:
                bodies = [
                    {"messages": each.messages, "stream_options": {"include_usage": True}, **shared}
                    for each in turn
                ]
                traffic = serve.Traffic("/v1/chat/completions", bodies, streams, math.inf)
                timings, seconds = serve.send(endpoint, traffic, 0)
                result = offline.measure_throughput(llm, turn, params)
                assert sum(each.output_tokens for each in timings) == result["total_output_tokens"]
                tokens += result["total_output_tokens"]
                offline_seconds += result["duration"]
                http_seconds += seconds
            ratios.append(offline_seconds / http_seconds)
            print(
                f"{streams} streams: offline {tokens / offline_seconds:.0f} tokens/s, "
                f"HTTP {tokens / http_seconds:.0f}, ratio {ratios[-1]:.2f}"
            )
    return int(min(ratios) < 0.9)


if __name__ == "__main__":
    sys.exit(main())
