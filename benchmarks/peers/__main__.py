"""Our engine against llama.cpp and ik_llama.cpp, and against the machine's limits.

It writes results.json, table.md and peers.png. What results.json already holds is
measured again only if --only names it, so a run can be resumed. The exit status is 1 if a target is
missed, and 2 after an error.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.peers import report
from benchmarks.peers.limits import Limits
from benchmarks.peers.llama import BENCH, SERVER, Build
from benchmarks.peers.peer_flags import DRAFT_MODEL, IK_LLAMA_CPP, LLAMA_CPP
from benchmarks.peers.races import HTTP_PROMPTS, HTTP_ROUNDS, long_prompt, speculation
from benchmarks.peers.setting import (
    BF16,
    MODELS,
    SMALL,
    SMOL_3B,
    WINT4,
    WINT8,
    Setting,
    Tools,
)
from benchmarks.peers.table import BOUNDS, COMPARISONS, Bound, Comparison
from fastdeploy_mtp import InputError, host
from fastdeploy_mtp.chat.prompt_file import read_entries
from fastdeploy_mtp.entrypoints.cli.collect_env import processor_name
from fastdeploy_mtp_backends.cpu_weight_cache import SIZE_VARIABLE

Measure = Callable[[Setting], Any]
ROWS: list[tuple[Measure, Comparison | Bound]] = [
    *((row.race, row) for row in COMPARISONS),
    *((row.measure, row) for row in BOUNDS),
]
_TOO_SLOW_FOR_QUICK = {(speculation, SMOL_3B)} | {
    (long_prompt, model) for model in MODELS.values() if model not in SMALL
}


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).expanduser().absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    programs = f"the folder with {BENCH} and {SERVER}"
    parser.add_argument("--llama-cpp", type=path, required=True, help=programs)
    parser.add_argument("--ik-llama-cpp", type=path, required=True, help=programs)
    parser.add_argument("--llama-cpp-avx2", type=path, help="the same, built for AVX2 only")
    parser.add_argument("--transformers-python", type=path, help="one with torch and transformers")
    files = f"holds {DRAFT_MODEL} and so on, and the folders that models.random_qwen writes"
    parser.add_argument("--ggufs", type=path, required=True, help=files)
    parser.add_argument("--prompts", type=path, required=True, help="a prompt file, as for bench")
    parser.add_argument("--output", type=path, required=True, help="a folder")
    parser.add_argument("--threads", type=int, default=host.usable_cores(), help="of each engine")
    names = list(dict.fromkeys(measure.__name__ for measure, _ in ROWS))
    parser.add_argument("--only", nargs="+", choices=names, help="measure just these")
    large = [name for name, model in MODELS.items() if model not in SMALL]
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=large, help="default: 1.7B and above"
    )
    weights = [each.name for each in (BF16, WINT8, WINT4)]
    parser.add_argument("--weights", nargs="+", choices=weights, help="default: all")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="one round in wint8, with each peer's usual flags, and not the slowest cells",
    )
    args = parser.parse_args()
    args.weights = args.weights or ([WINT8.name] if args.quick else weights)
    args.models = [MODELS[name] for name in args.models]
    measured = {each.__name__ for each, row in ROWS if set(row.models) & set(args.models)}
    for name in set(args.only or ()) - measured:
        parser.error(f"{name} is not measured with these models")
    for name, flag in (("avx2", "--llama-cpp-avx2"), ("transformers", "--transformers-python")):
        if not getattr(args, flag[2:].replace("-", "_")):
            if name in (args.only or ()):
                parser.error(f"{name} needs {flag}")
            if not args.only and name in measured:
                print(f"Without {flag}, {name} is not measured.", file=sys.stderr)
            names.remove(name)
    args.names = args.only or names
    return args


def gather_tools(args: argparse.Namespace, scratch: Path) -> Tools:
    if args.threads < 1:
        raise InputError("--threads must be at least 1")
    peers = [
        Build(LLAMA_CPP, args.llama_cpp, args.threads, scratch),
        Build(IK_LLAMA_CPP, args.ik_llama_cpp, args.threads, scratch),
    ]
    avx2 = args.llama_cpp_avx2 and Build(LLAMA_CPP, args.llama_cpp_avx2, args.threads, scratch)
    programs = [peer.folder / name for peer in peers for name in (BENCH, SERVER)]
    programs += [args.llama_cpp_avx2 and args.llama_cpp_avx2 / BENCH, args.transformers_python]
    for program in filter(None, programs):
        if not (program.is_file() and os.access(program, os.X_OK)):
            raise InputError(f"{program} is not a program")
    if len(read_entries(args.prompts)) < HTTP_PROMPTS * HTTP_ROUNDS:
        raise InputError(f"{args.prompts} must hold {HTTP_PROMPTS * HTTP_ROUNDS} prompts or more")
    limits = Limits(scratch, args.threads)
    python, probe = args.transformers_python, "import torch, transformers"
    if python and subprocess.run([python, "-c", probe], capture_output=True).returncode:
        raise InputError(f"{python} cannot {probe}")
    return Tools(
        peers, avx2, python, args.ggufs, args.prompts, limits, args.threads, scratch, args.quick
    )


def read_results(path: Path, machine: str) -> report.Results:
    if not path.exists():
        return report.Results(machine)
    try:
        results = msgspec.json.decode(path.read_bytes(), type=report.Results)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} cannot be resumed: {error}") from None
    if results.machine != machine:
        raise InputError(f"{path} is from {results.machine}, not {machine}")
    return results


def measure_all(args: argparse.Namespace, tools: Tools) -> report.Results:
    work = [
        (measure, row, Setting(tools, model, weights))
        for model in args.models  # One model's files stay cached.
        for measure, row in ROWS
        for weights in row.weights
        if measure.__name__ in args.names and model in row.models and weights.name in args.weights
        if not (args.quick and (measure, model) in _TOO_SLOW_FOR_QUICK)
    ]
    for gguf in [args.ggufs / DRAFT_MODEL, *(setting.gguf for *_, setting in work)]:
        if not gguf.is_file():
            raise InputError(f"{gguf} is missing")
    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / "results.json"
    machine = f"{processor_name()}, {tools.limits.isa}, {args.threads} threads"
    results = read_results(path, machine + ", quick" * args.quick)
    measured: set[str] = set()
    for measure, row, setting in work:
        stored: dict[str, Any] = results.figures if isinstance(row, Bound) else results.races
        key = report.key(measure, setting.model, setting.weights)
        if key not in (measured if args.only else stored):
            measured.add(key)
            print(key, file=sys.stderr, flush=True)
            stored[key] = measure(setting)
            (partial := path.with_suffix(".partial")).write_bytes(msgspec.json.encode(results))
            partial.replace(path)
    return results


def main() -> int:
    args = parse_arguments()
    os.environ[SIZE_VARIABLE] = "0"  # Writing that cache would compete with the engines.
    logging.getLogger().setLevel(logging.WARNING)  # Importing Paddle lowered it.
    try:
        with tempfile.TemporaryDirectory() as scratch:
            results = measure_all(args, gather_tools(args, Path(scratch)))
    except (InputError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    text, all_are_met = report.tables(results)
    print(text)
    (args.output / "table.md").write_text(text)
    report.plot(results, args.output / "peers.png")
    return int(not all_are_met)


if __name__ == "__main__":
    sys.exit(main())
