"""The worker's memory, with the MTP head on.

Targets: an 8-bit cache holds 2.0x the tokens per byte, and memory outside the weights and the KV
pool does not follow max_num_seqs x max_model_len.
"""

import argparse
import sys

import psutil

from fastdeploy_mtp import LLM, SamplingParams
from fastdeploy_mtp.config import INT8, KV_QUANT_TYPES

MEBIBYTE = 2**20
SEQUENCES, CONTEXT = 8, 800


def worker_mebibytes(model: str, sequences: int, context: int) -> float:
    """Resident memory after the same work, which touches the same weights and KV blocks."""
    options = {"quantization": "wint8", "kv_cache_quant_type": INT8, "num_gpu_blocks_override": 128}
    fixed = {"method": "mtp", "adaptive": False}
    with LLM(
        model, max_num_seqs=sequences, max_model_len=context, speculative_config=fixed, **options
    ) as llm:
        prompts = [list(range(first, first + 150)) for first in range(1000, 1000 + SEQUENCES)]
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
        children = psutil.Process().children(recursive=True)
        [worker] = [child for child in children if "fastdeploy_mtp.worker" in child.cmdline()]
        return worker.memory_info().rss / MEBIBYTE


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

    resident = {}
    for size in [(SEQUENCES * a, CONTEXT * b) for a in (1, 10) for b in (1, 10)]:
        resident[size] = worker_mebibytes(model, *size)
        print(f"max_num_seqs {size[0]}, max_model_len {size[1]}: {resident[size]:.0f} MiB")
    base, longer, wider, both = resident.values()
    # What neither limit explains alone. Huge pages make the reading move in steps of 2 MiB.
    from_product = both - longer - wider + base
    print(f"growth with the product: {from_product:+.0f} MiB")
    return int(token_bytes["none"] < 2 * token_bytes[INT8] or from_product > 8)


if __name__ == "__main__":
    sys.exit(main())
