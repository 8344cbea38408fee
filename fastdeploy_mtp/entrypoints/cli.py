"""The `fastdeploy-mtp` command."""

import argparse
import json
import logging
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from fastdeploy_mtp.config import INT8, KV_QUANT_TYPES, EngineConfig
from fastdeploy_mtp.entrypoints import terminal
from fastdeploy_mtp.entrypoints.bench.command import add_bench_commands
from fastdeploy_mtp.entrypoints.flags import Parser, add_engine_flags, flag, given
from fastdeploy_mtp.entrypoints.llm import LLM
from fastdeploy_mtp.entrypoints.openai.command import add_serve_flags
from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.models.files import PROBE_FILE
from fastdeploy_mtp.sampling_params import SamplingParams

if TYPE_CHECKING:
    from fastdeploy_mtp.training.probe import ProbeReport

_DEVICE_OPTIONS = ["backend", "cpu_isa", "num_threads"]
_TRAINING_OPTIONS = ["model", *_DEVICE_OPTIONS, "quantization"]
_CALIBRATION_OPTIONS = [*_TRAINING_OPTIONS, "speculative_config", "max_model_len"]
_SAMPLING_FLAGS = {
    "temperature": (float, "0 is greedy (default: the model's, or 1)"),
    "top_k": (int, "keep this many of the likeliest tokens"),
    "top_p": (float, "keep the likeliest tokens that add up to this probability"),
    "min_p": (float, "keep tokens with at least this share of the likeliest one's probability"),
    "repetition_penalty": (float, "above 1, discourages tokens in the prompt or output"),
    "presence_penalty": (float, "subtracted once from tokens already output"),
    "frequency_penalty": (float, "subtracted for each time a token was output"),
    "seed": (int, "fixes the output (default: random)"),
    "max_tokens": (int, "(default: the rest of the context)"),
    "min_tokens": (int, "nothing ends the answer within this many tokens"),
}
_FEW_POSITIONS = 1000
_INTERRUPTED = 130


def _add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="answer this, after any piped input, and exit")
    parser.add_argument(
        "--show-drafts", action="store_true", help="colour accepted drafts by their source"
    )
    group = parser.add_argument_group("sampling options")
    for name, (kind, description) in _SAMPLING_FLAGS.items():
        group.add_argument(flag(name), type=kind, help=description)
    group.add_argument("--stop", action="append", help="a stop string; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the end of the answer")


def _sampling_params(args: argparse.Namespace) -> SamplingParams:
    return SamplingParams(**given(args, [*_SAMPLING_FLAGS, "stop", "ignore_eos"]))


def _chat(args: argparse.Namespace) -> None:
    params = _sampling_params(args)
    with LLM(**given(args)) as llm:
        terminal.chat(llm, params, args.prompt, args.system_prompt, args.show_drafts)


def _complete(args: argparse.Namespace) -> None:
    params = _sampling_params(args)
    with LLM(**given(args)) as llm:
        terminal.complete(llm, params, args.prompt, args.show_drafts)


def _train_mtp(args: argparse.Namespace) -> None:
    from fastdeploy_mtp.training.environment import prepare_process

    config = EngineConfig.from_options(given(args))
    prepare_process(config.num_threads)
    from fastdeploy_mtp.training.run import add_probes, train_head, train_only_probes

    job = config, args.output, args.prompts, args.init, args.max_minutes
    if args.probe_only:
        _report_probes(train_only_probes(*job), args.output)
        head = {} if args.init in (None, "bundled") else {"model": args.init}
        setting = json.dumps(head | {"probe": str(args.output)})
        return print(f"Serve with --speculative-config {shlex.quote(setting)}")
    try:
        acceptance, before = train_head(*job)
    except KeyboardInterrupt:
        print("\nStopped. Run the same command again to resume.", file=sys.stderr)
        raise
    print(f"Wrote the head to {args.output}.")
    print(f"Greedy acceptance at {acceptance.positions:,} held-out positions:")
    for depth, rate in enumerate(acceptance.by_depth, 1):
        was = f" (was {before.by_depth[depth - 1]:.1%})" if before else ""
        print(f"  depth {depth}: {rate:.1%}{was}")
    if acceptance.positions < _FEW_POSITIONS:
        print("That is too few to trust. A larger --max-minutes continues this run.")
    probes = add_probes(config, args.output, args.prompts, args.max_minutes)
    return _report_probes(probes, args.output)


def _report_probes(reports: Sequence["ProbeReport"], folder: Path) -> None:
    if reports:
        print(
            f"Wrote {folder / PROBE_FILE}. Held-out drafts pruned while 95% of the accepted stay:"
        )
    for each in reports:
        print(
            f"  after {each.layer + 1} layers: {each.pruned:.0%} of {each.drafts:,} "
            f"({each.pruned_by_priors:.0%} by their priors alone)"
        )
    if any(each.pruned <= each.pruned_by_priors for each in reports):
        print("That is no better than the priors. Give --probe-only more minutes before pruning.")


def _calibrate(args: argparse.Namespace) -> None:
    from fastdeploy_mtp.calibration.fitting import Recipe
    from fastdeploy_mtp.calibration.run import calibrate

    is_int8 = args.kv_cache_quant_type == INT8
    limit = (1 if is_int8 else 2) if args.max_loss is None else args.max_loss
    if not limit >= 0:
        raise InputError(f"--max-loss must be at least 0, not {limit}")
    if args.zero_points and not is_int8:
        raise InputError("--zero-points is only for int8")
    zero_points = is_int8 and args.zero_points is not False
    recipe = Recipe(args.kv_cache_quant_type, args.granularity == "channel", zero_points)
    config = EngineConfig.from_options(given(args, _CALIBRATION_OPTIONS))
    report = calibrate(config, recipe, args.output, args.prompts, limit / 100)
    comparison = report.comparison
    print(
        f"{recipe.quant_type} against 16 bits, on {comparison.tokens:,} held-out tokens in texts "
        f"of up to {report.longest_text:,}:"
    )
    print(f"  loss (expected rise in perplexity): {report.loss:.3%}, limit {limit:g}%")
    print(f"  perplexity of this text: {comparison.perplexity_change:+.2%}")
    print(f"  same likeliest token: {comparison.top1_agreement:.1%}")
    print(f"  values clipped: {report.clip_rate:.4%}")
    if not report.loss <= limit / 100:
        sys.exit(f"error: the loss is above --max-loss, so {args.output} was not written")
    print(f"Wrote {args.output}. Serve with --kv-cache-scales {shlex.quote(str(args.output))}")


def _check_backend(args: argparse.Namespace) -> None:
    from fastdeploy_mtp import conformance
    from fastdeploy_mtp.backend import create_backend

    backend = create_backend(EngineConfig.from_options({"model": "none", **given(args)}))
    if not conformance.print_table(backend):
        sys.exit(1)


def _collect_env(_: argparse.Namespace) -> None:
    from fastdeploy_mtp.entrypoints.environment import describe

    for name, value in describe():
        print(f"{name}: {value}")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser("fastdeploy-mtp")
    parser.add_argument("--version", action="version", version=metadata.version("fastdeploy-mtp"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def bare_command(name: str, summary: str) -> Parser:
        return commands.add_parser(name, help=summary, description=summary)

    def command(
        name: str,
        run: Callable[[argparse.Namespace], None],
        summary: str,
        options: Collection[str] | None = None,
    ) -> argparse.ArgumentParser:
        subparser = bare_command(name, summary)
        subparser.set_defaults(run=run)
        add_engine_flags(subparser, options)
        return subparser

    add_serve_flags(bare_command("serve", "Run an OpenAI-compatible server."))
    add_bench_commands(bare_command("bench", "Measure a server, speculation or throughput."))

    chat = command("chat", _chat, "Chat with a model in the terminal.")
    _add_prompt_flags(chat)
    chat.add_argument("--system-prompt")
    _add_prompt_flags(command("complete", _complete, "Continue a text."))

    command("check-backend", _check_backend, "Check a device against NumPy.", _DEVICE_OPTIONS)
    bare_command("collect-env", "Print what a bug report needs.").set_defaults(run=_collect_env)

    train = command("train-mtp", _train_mtp, "Train an MTP head for a model.", _TRAINING_OPTIONS)
    train.add_argument("--output", type=Path, required=True, help="the folder to write to")
    train.add_argument("--prompts", type=Path, help="a file of prompts (default: the model's own)")
    train.add_argument(
        "--init", metavar="HEAD", help="tune this head: a folder, a Hugging Face name or `bundled`"
    )
    train.add_argument(
        "--max-minutes",
        type=float,
        default=60,
        help="the time budget, earlier runs into the same folder included (default: 60)",
    )
    train.add_argument(
        "--pipeline-parallel-size",
        "-pp",
        type=int,
        default=2,
        help="fit probes that prune drafts between this many stages; 1 fits none (default: 2)",
    )
    train.add_argument("--pipeline-layers", help="the stages' numbers of layers, as for serve")
    train.add_argument(
        "--probe-only",
        action="store_true",
        help="train no head: fit probes for --init, or else for the model's own drafts",
    )

    scales = command("calibrate", _calibrate, "Find 8-bit KV scales.", _CALIBRATION_OPTIONS)
    scales.add_argument("--output", type=Path, required=True, help="the JSON file for the scales")
    scales.add_argument("--prompts", type=Path, help="a file of prompts (default: the model's own)")
    scales.add_argument(
        "--kv-cache-quant-type", choices=KV_QUANT_TYPES, default=INT8, help="(default: int8)"
    )
    scales.add_argument(
        "--granularity", choices=["channel", "head"], default="channel", help="(default: channel)"
    )
    scales.add_argument(
        "--zero-points", action=argparse.BooleanOptionalAction, help="(default: on for int8)"
    )
    scales.add_argument(
        "--max-loss",
        type=float,
        metavar="PERCENT",
        help="fail above this expected rise in perplexity (default: 1 for int8, 2 for FP8)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    logger = logging.getLogger("fastdeploy_mtp")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Importing Paddle makes the root logger verbose, and a download would list its requests.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.
    try:
        args = build_parser().parse_args(argv)
        args.run(args)
    except (InputError, EngineError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has what it wanted. Python would otherwise fail again, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
