"""The flags of `fastdeploy-mtp run-batch`."""

import argparse
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.flags import Parser, add_flags, given
from fastdeploy_mtp.entrypoints.foreign_options import (
    FOREIGN_OPTIONS,
    add_foreign_flags,
    engine_config,
)
from fastdeploy_mtp.entrypoints.server.options import ServerOptions
from fastdeploy_mtp.errors import InputError


def add_batch_flags(parser: Parser) -> None:
    parser.add_argument(
        "-i", "--input-file", type=Path, required=True, help="OpenAI's batch JSON Lines"
    )
    parser.add_argument(
        "-o",
        "--output-file",
        type=Path,
        required=True,
        help="the results; those that it already holds for this input are kept",
    )
    add_flags(parser, "request options", ServerOptions, ["served_model_name", "strict_requests"])
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="the same as --model")
    add_flags(parser, "engine options", EngineConfig)
    add_foreign_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    if bool(args.model) == bool(args.model_name):
        raise InputError("give the model once, with or without --model")
    args.model = args.model or args.model_name
    config = engine_config(given(args) | given(args, FOREIGN_OPTIONS))
    names = tuple(args.served_model_name or [config.model])
    options = ServerOptions(served_model_name=names, strict_requests=bool(args.strict_requests))
    from fastdeploy_mtp.entrypoints.batch.run import run_batch

    run_batch(config, options, args.input_file, args.output_file)
