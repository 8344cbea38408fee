"""The first run on a GPU, in ten minutes: conformance, exactness, and then speed.

It needs nvcc, torch and Triton, but neither Paddle nor a network, and installs nothing. Each stage
has processes of its own and a time limit, so a failure costs only that stage.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import plugin

# A round's stages run at once, and must end by so many seconds after the start.
_ROUNDS = [
    (["build"], 60),
    (["conformance", "exactness"], 230),
    (["speed"], 440),
    (["kernels"], 580),
]
_STAGES = [stage for stages, _ in _ROUNDS for stage in stages]
_GRAPH_WARNING = "CUDA graph"


def run_stage(arguments: list[str], deadline: float | None) -> dict[str, Any]:
    command = [sys.executable, "-m", f"{__package__}.stage", *arguments]
    started, pipe = time.monotonic(), subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            output, log = process.communicate(timeout=deadline and deadline - started)
        except subprocess.TimeoutExpired:
            process.kill()  # Its engines end with it.
            output, log = process.communicate()
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    warnings = [line for line in log.splitlines() if _GRAPH_WARNING in line]
    report = {
        "stage": " ".join(arguments),
        "ok": not (process.returncode or warnings) and all(r.get("ok", True) for r in results),
        "seconds": round(time.monotonic() - started, 1),
        "ran_out_of_time": process.returncode == -signal.SIGKILL,
        "results": results,
        "graph_warnings": warnings,
        "log": log[-4000:],
    }
    failed = [each["name"] for each in results if not each.get("ok", True)]
    reasons = [*failed, *warnings, *log.splitlines()[-1:] * bool(process.returncode)]
    outcome = "ok" if report["ok"] else f"FAILED: {'; '.join(reasons) or 'out of time'}"
    print(
        f"{report['stage']}: {len(results)} results, {report['seconds']} s, {outcome}", flush=True
    )
    return report


def run_rounds(args: argparse.Namespace) -> bool:
    started, reports = time.monotonic(), list[dict[str, Any]]()
    # Most of the checks' time is Triton's compiler, which uses one core.
    shards = max(1, min(8, (os.cpu_count() or 1) // 2))
    for stages, seconds in _ROUNDS:
        jobs = [[stage] for stage in stages if stage in (*args.only, "build")]
        if ["conformance"] in jobs:
            jobs[:1] = [["conformance", str(shard), str(shards)] for shard in range(shards)]
        deadlines = [None if args.rehearse else started + seconds] * len(jobs)
        with ThreadPoolExecutor(len(jobs) or 1) as pool:
            reports += pool.map(run_stage, jobs, deadlines)
        args.output.write_text(
            json.dumps({"rehearsal": args.rehearse, "stages": reports}, indent=1)
        )
    return all(each["ok"] for each in reports)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--wheels", type=Path, help="a folder of packages that this machine lacks")
    parser.add_argument("--only", nargs="+", choices=_STAGES, default=_STAGES)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run everything at tiny sizes under Triton's interpreter, which needs no GPU",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for wheel in args.wheels.glob("*.whl") if args.wheels else ():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(name)
        os.environ.update(CARD_FOLDER=name, TRITON_INTERPRET=str(int(args.rehearse)))
        with plugin.installed(Path(name), "card", f"{__package__}.on_torch:create"):
            return int(not run_rounds(args))


if __name__ == "__main__":
    sys.exit(main())
