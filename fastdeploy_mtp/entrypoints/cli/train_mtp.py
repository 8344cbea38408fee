"""The flags and reports of `fastdeploy-mtp train-mtp`."""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.flags import DEVICE_OPTIONS, add_engine_flags, given
from fastdeploy_mtp.formats.model_folder import PROBE_FILE
from fastdeploy_mtp.host import duration

if TYPE_CHECKING:
    from fastdeploy_mtp.training.probe import ProbeReport
    from fastdeploy_mtp.training.run import Schedule
    from fastdeploy_mtp.training.speed import SpeedUps

_OPTIONS = ["model", "base_model", *DEVICE_OPTIONS, "quantization"]
_OPTIONS += ["limit_mm_per_prompt", "mm_processor_kwargs", "revision", "download_dir"]
_FEW_POSITIONS = 1000


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_train_mtp)
    add_engine_flags(parser, _OPTIONS)
    parser.add_argument("--output", type=Path, required=True, help="the folder for the head")
    parser.add_argument(
        "--prompts",
        type=Path,
        help="a file of prompts to train on (default: the model writes them)",
    )
    parser.add_argument(
        "--init", metavar="HEAD", help="tune this head: a folder, a Hugging Face name or `bundled`"
    )
    parser.add_argument(
        "--max-minutes",
        type=float,
        default=60,
        help="the time budget, earlier runs into the same folder included (default: 60)",
    )
    parser.add_argument(
        "--pipeline-parallel-size",
        "-pp",
        type=int,
        help="also fit probes for a pipeline of this many stages. A probe is a small classifier "
        "that drops unlikely drafts between stages. (default: none, or 2 with --probe-only)",
    )
    parser.add_argument("--pipeline-layers", help="the stages' numbers of layers, as for serve")
    parser.add_argument(
        "--probe-only",
        action="store_true",
        help="only fit probes: for the head in --init, or else for the model's own drafts",
    )


def _train_mtp(args: argparse.Namespace) -> None:
    from fastdeploy_mtp.training.environment import prepare_process

    started = time.monotonic()
    if args.pipeline_parallel_size is None:
        of_layers = args.pipeline_layers and 1 + args.pipeline_layers.count(",")
        args.pipeline_parallel_size = of_layers or (2 if args.probe_only else 1)
    config = EngineConfig.from_options(given(args))
    prepare_process(config.num_threads)
    from fastdeploy_mtp.training import run

    job = config, args.output, args.prompts, args.init, args.max_minutes
    if args.probe_only:
        _report_probes(run.train_only_probes(*job), args.output)
        head = {} if args.init in (None, "bundled") else {"model": args.init}
        setting = json.dumps(head | {"probe": str(args.output)})
        return print(f"Serve with --speculative-config {shlex.quote(setting)}")
    _show_schedule(schedule := run.Schedule.of(config, args.max_minutes))
    try:
        acceptance, before, _ = outcome = run.train_head(*job)
    except KeyboardInterrupt:
        print("\nStopped. Run the same command again to resume.", file=sys.stderr)
        raise
    print(f"Wrote the head to {args.output}.")
    print(f"Drafts right up to each depth, at {acceptance.positions:,} held-out positions:")
    for depth, rate in enumerate(acceptance.by_depth, 1):
        was = f" (was {before.by_depth[depth - 1]:.1%})" if before else ""
        print(f"  depth {depth}: {rate:.1%}{was}")
    if acceptance.positions < _FEW_POSITIONS:
        print("That is too few to trust. A larger --max-minutes continues this run.")
    _report_probes(run.add_probes(config, args.output, args.prompts, args.max_minutes), args.output)
    try:
        _report_speed(
            run.measure_head(config, args.output, args.prompts, outcome, schedule.measuring)
        )
    finally:  # The head is whole, even if measuring is interrupted.
        print(f"This run took {duration(time.monotonic() - started)}. Serve the head with:")
        print(f"  {_serve_command(args)}")
    return None


def _report_speed(speed: "SpeedUps") -> None:
    print(
        f"On {speed.num_prompts} held-out prompts, one stream is "
        f"{speed.with_head / speed.before:.2f}x as fast as before: {speed.with_head:.2f}x plain "
        f"decoding with this head, and {speed.before:.2f}x with the model's default drafts."
    )


def _show_schedule(schedule: "Schedule") -> None:
    names = "generate chats", "train the head", "fit probes", "measure the speed-up"
    phases = [f"{name} ({duration(s)})" for name, s in zip(names, schedule, strict=True) if s]
    print(
        f"Phases: {', '.join(phases)}. That is {duration(sum(schedule))} in all, plus loading the "
        "model. A resumed run skips what is done.",
        file=sys.stderr,
    )


def _serve_command(args: argparse.Namespace) -> str:
    words = ["fastdeploy-mtp", "serve"]
    for name, value in given(args).items():
        if value is not None and (name, value) != ("pipeline_parallel_size", 1):
            words += [
                f"--{name.replace('_', '-')}",
                json.dumps(value) if isinstance(value, dict) else str(value),
            ]
    return shlex.join([*words, "--speculative-config", json.dumps({"model": str(args.output)})])


def _report_probes(reports: Sequence["ProbeReport"], folder: Path) -> None:
    if reports:
        print(
            f"Wrote {folder / PROBE_FILE}. Held-out drafts pruned while 95% of the accepted stay:"
        )
    for each in reports:
        print(
            f"  after {each.layer + 1} layers: {each.pruned:.0%} of {each.drafts:,} "
            f"({each.pruned_by_priors:.0%} without the probe)"
        )
    if any(each.pruned <= each.pruned_by_priors for each in reports):
        print("That is no better than without it. Give --probe-only more minutes before pruning.")
