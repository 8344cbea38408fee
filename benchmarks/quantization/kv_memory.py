"""The worker's memory, with the MTP head on.

Targets: an 8-bit cache holds 2.0x the tokens per byte, and memory outside the weights and the KV
pool does not follow max_num_seqs x max_model_len.
"""

import argparse
import sys

import numpy as np
import psutil

from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import INT8, KV_QUANT_TYPES, EngineConfig
from fastdeploy_mtp.worker.worker import Worker

MEBIBYTE = 2**20
SEQUENCES, CONTEXT = 8, 800


def worker_mebibytes(model: str, sequences: int, context: int) -> np.ndarray:
    """Its buffers, touched or not, and its resident memory after the same work."""
    options = {
        "quantization": "wint8",
        "kv_cache_quant_type": INT8,
        "num_gpu_blocks_override": 128,
        "max_num_seqs": sequences,
        "max_model_len": context,
        "speculative_config": {"method": "mtp", "adaptive": False},
    }
    runner = Worker(EngineConfig.from_options({"model": model, **options})).runner
    with LLM(model, **options) as llm:
        prompts = [list(range(first, first + 150)) for first in range(1000, 1000 + SEQUENCES)]
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
        children = psutil.Process().children(recursive=True)
        [worker] = [child for child in children if "fastdeploy_mtp.worker" in child.cmdline()]
        return np.array([runner.backend.buffer_bytes, worker.memory_info().rss]) / MEBIBYTE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    model = parser.parse_args().model

    token_bytes = {}
    for cache in ["none", *KV_QUANT_TYPES]:
        with LLM(model, kv_cache_quant_type=cache, speculative_config={"method": "mtp"}) as llm:
            stats = llm.kv_cache_stats()
        token_bytes[cache] = stats.num_bytes / stats.num_tokens
        ratio = token_bytes["none"] / token_bytes[cache]
        print(f"{cache}: {token_bytes[cache]:,.0f} bytes per token, {ratio:.2f}x the tokens")

    sizes = {}
    for limits in [(SEQUENCES * a, CONTEXT * b) for a in (1, 10) for b in (1, 10)]:
        buffers, resident = sizes[limits] = worker_mebibytes(model, *limits)
        print(
            f"max_num_seqs {limits[0]}, max_model_len {limits[1]}: buffers {buffers:.1f} MiB, "
            f"resident {resident:.0f} MiB"
        )
    base, longer, wider, both = sizes.values()
    buffers, resident = both - longer - wider + base
    print(
        f"what neither limit explains alone: buffers {buffers:+.2f} MiB, resident {resident:+.0f}"
    )
    # Huge pages make resident memory move in steps of 2 MiB.
    return int(token_bytes["none"] < 2 * token_bytes[INT8] or buffers > 0.1 or resident > 8)


if __name__ == "__main__":
    sys.exit(main())
