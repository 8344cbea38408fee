"""The `fastdeploy-mtp` command."""

import argparse
import errno
import logging
import os
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from importlib import metadata

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.batch.command import add_batch_flags
from fastdeploy_mtp.entrypoints.bench.command import add_bench_commands
from fastdeploy_mtp.entrypoints.cli import terminal
from fastdeploy_mtp.entrypoints.cli.calibrate import add_calibrate_flags
from fastdeploy_mtp.entrypoints.cli.train_mtp import add_train_flags
from fastdeploy_mtp.entrypoints.flags import DEVICE_OPTIONS, Parser, add_engine_flags, flag, given
from fastdeploy_mtp.entrypoints.llm import LLM
from fastdeploy_mtp.entrypoints.server.command import add_serve_flags
from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.sampling_params import SamplingParams

_SAMPLING_FLAGS = {
    "temperature": (float, "0 is greedy (default: the model's, or 1)"),
    "top_k": (int, "keep this many of the likeliest tokens"),
    "top_p": (float, "keep the likeliest tokens that add up to this probability"),
    "min_p": (float, "keep tokens with at least this share of the likeliest one's probability"),
    "repetition_penalty": (float, "above 1, discourages tokens in the prompt or output"),
    "presence_penalty": (float, "subtracted once from tokens already output"),
    "frequency_penalty": (float, "subtracted for each time a token was output"),
    "max_tokens": (int, "the longest answer (default: the rest of the context)"),
    "min_tokens": (int, "nothing ends the answer within this many tokens"),
}
_INTERRUPTED = 130


def _add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="use this text, after any piped input, and exit")
    parser.add_argument(
        "--show-drafts",
        action="store_true",
        help="colour the tokens that speculation guessed right",
    )
    group = parser.add_argument_group("sampling options")
    for name, (kind, description) in _SAMPLING_FLAGS.items():
        group.add_argument(flag(name), type=kind, help=description)
    group.add_argument("--stop", action="append", help="a stop string; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the end of the answer")


def _sampling_params(args: argparse.Namespace) -> SamplingParams:
    return SamplingParams(**given(args, [*_SAMPLING_FLAGS, "seed", "stop", "ignore_eos"]))


def _chat(args: argparse.Namespace) -> None:
    params = _sampling_params(args)
    images = list(map(terminal.open_image, args.image))  # before the model takes its time to load
    with LLM(**given(args)) as llm:
        terminal.chat(llm, params, args.prompt, args.system_prompt, args.show_drafts, images)


def _complete(args: argparse.Namespace) -> None:
    params = _sampling_params(args)
    with LLM(**given(args)) as llm:
        terminal.complete(llm, params, args.prompt, args.show_drafts)


def _check_backend(args: argparse.Namespace) -> None:
    from fastdeploy_mtp import conformance
    from fastdeploy_mtp.backend import create_backend

    backend = create_backend(EngineConfig.from_options({"model": "none", **given(args)}))
    if not conformance.print_table(backend):
        sys.exit(1)


def _collect_env(_: argparse.Namespace) -> None:
    from fastdeploy_mtp.entrypoints.cli.collect_env import describe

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
    add_batch_flags(
        bare_command("run-batch", "Answer a file of requests in OpenAI's batch format.")
    )
    add_bench_commands(bare_command("bench", "Measure a server, speculation or throughput."))

    chat = command("chat", _chat, "Chat with a model in the terminal.")
    _add_prompt_flags(chat)
    chat.add_argument("--system-prompt", help="a system message to begin the chat with")
    chat.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="PATH_OR_URL",
        help="an image to go with the first question; may be repeated",
    )
    _add_prompt_flags(command("complete", _complete, "Continue a text."))

    command("check-backend", _check_backend, "Check a device against NumPy.", DEVICE_OPTIONS)
    bare_command("collect-env", "Print what a bug report needs.").set_defaults(run=_collect_env)
    add_train_flags(
        bare_command("train-mtp", "Train a drafter (an MTP head) that speeds up a model.")
    )
    add_calibrate_flags(bare_command("calibrate", "Find the scales that an 8-bit KV cache needs."))
    return parser


def _set_up_logging() -> None:
    logger = logging.getLogger("fastdeploy_mtp")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Importing Paddle lowers the root logger to INFO, and gives it a handler unless it has one.
    only_warnings = logging.StreamHandler()
    only_warnings.setLevel(logging.WARNING)
    logging.getLogger().addHandler(only_warnings)
    logging.getLogger("huggingface_hub").propagate = False  # It prints its own warnings.
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.


def main(argv: Sequence[str] | None = None) -> int:
    _set_up_logging()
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
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
