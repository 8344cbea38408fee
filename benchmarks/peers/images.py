"""Time to the first token of an answer about one image, with SmolVLM-256M.

Targets: 1.2x as fast as llama.cpp, and 1.5x as fast as transformers in its faster float type. Our
time includes decoding and resizing the image. llama.cpp's runs from its first tile's encoding.
"""

import argparse
import io
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

from fastdeploy_mtp import LLM, SamplingParams

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image."
_LLAMA_CPP, _TRANSFORMERS = 1.2, 1.5
_TRANSFORMERS_SIDE = Path(__file__).with_name("transformers_image.py")


def time_ours(llm: LLM, image: bytes) -> float:
    llm.reset_caches()
    before, started = llm._engine.connection.inspect().encoded_images, time.perf_counter()
    content = [
        {"type": "image", "image": Image.open(io.BytesIO(image))},
        {"type": "text", "text": QUESTION},
    ]
    llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1), use_tqdm=False)
    seconds = time.perf_counter() - started
    print(f"  we encoded {llm._engine.connection.inspect().encoded_images - before} tiles")
    return seconds


def time_llama_cpp(args: argparse.Namespace, flags: str) -> float:
    command = [args.llama_mtmd_cli, "-m", args.gguf, "--mmproj", args.mmproj, "--image", args.image]
    command += ["-p", QUESTION, *f"-n 1 -t {args.threads} -lv 3 {flags}".split()]
    started, tiles = 0.0, 0
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout or ():
            if found := re.search(r"encoding mtmd batch, n_chunks = (\d+)", line):
                started, tiles = started or time.perf_counter(), tiles + int(found[1])
            last_line_at = time.perf_counter()
    if process.returncode or not tiles:
        raise RuntimeError(f"{args.llama_mtmd_cli} failed, or logged no encoding")
    print(f"  llama.cpp encoded {tiles} tiles")
    return last_line_at - started


def time_transformers(args: argparse.Namespace, dtype: str) -> float:
    arguments = MODEL, args.image, QUESTION, dtype, str(args.threads)
    return float(subprocess.check_output([args.torch_python, "-P", _TRANSFORMERS_SIDE, *arguments]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, required=True)
    parser.add_argument("--quantization", help="wint8, to go with Q8_0 files")
    parser.add_argument("--llama-mtmd-cli", type=Path, required=True, help="the program")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--mmproj", type=Path, required=True)
    parser.add_argument("--torch-python", help="a Python 3.11 or later that has transformers")
    parser.add_argument("--torch-dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    with LLM(MODEL, quantization=args.quantization, num_threads=args.threads) as llm:
        entrants: dict[tuple[str, str], Callable[[], float]] = {
            ("ours", ""): partial(time_ours, llm, args.image.read_bytes())
        }
        for flags in ("-fa on", "-fa off"):
            entrants["llama.cpp", flags] = partial(time_llama_cpp, args, flags)
        for dtype in args.torch_dtypes if args.torch_python else ():
            entrants["transformers", dtype] = partial(time_transformers, args, dtype)
        seconds: dict[tuple[str, str], list[float]] = {each: [] for each in entrants}
        for number in range(args.rounds):
            for name in list(entrants)[:: -1 if number % 2 else 1]:
                seconds[name].append(entrants[name]())
    means = {name: statistics.mean(each) for name, each in seconds.items()}
    own, is_met = means["ours", ""], True
    for (engine, settings), mean in means.items():
        print(f"{engine} {settings}: {mean:.2f} s, {mean / own:.2f}x ours")
        is_met &= mean / own >= {"llama.cpp": _LLAMA_CPP, "transformers": _TRANSFORMERS}.get(
            engine, 1
        )
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
