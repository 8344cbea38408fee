"""Peak resident memory while a model loads, beyond the runtime's. Target: 1.2x its weights."""

import argparse
import re
import sys
import time
from pathlib import Path
from typing import Any

from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.host import mebibytes
from fastdeploy_mtp.loader.model_loader import ModelLoader
from fastdeploy_mtp.loader.plan import LoadPlan


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization", choices=["wint8", "wint4"])
    args = parser.parse_args()

    small: dict[str, Any] = {"max_model_len": 64, "max_num_batched_tokens": 8}
    plan = LoadPlan(EngineConfig(args.model, "cpu", quantization=args.quantization, **small))
    backend = create_backend(plan.config)  # Paddle belongs to the runtime.
    runtime, started = memory("VmRSS"), time.perf_counter()
    ModelLoader(plan, backend).load()
    ratio = (memory("VmHWM") - runtime) / backend.weight_bytes
    print(
        f"{mebibytes(backend.weight_bytes)} of weights in {time.perf_counter() - started:.1f} s, "
        f"with a peak of {ratio:.2f}x that beside a runtime of {mebibytes(runtime)}"
    )
    return int(ratio > 1.2)


if __name__ == "__main__":
    sys.exit(main())
