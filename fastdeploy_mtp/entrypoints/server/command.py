"""The flags of `fastdeploy-mtp serve`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.flags import Parser, add_flags, given
from fastdeploy_mtp.entrypoints.foreign_options import (
    FOREIGN_OPTIONS,
    add_foreign_flags,
    engine_config,
)
from fastdeploy_mtp.entrypoints.server.logs import server_log
from fastdeploy_mtp.entrypoints.server.options import (
    ServerOptions,
    keys_from_environment,
    read_origins,
)
from fastdeploy_mtp.errors import InputError


def add_serve_flags(parser: Parser) -> None:
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--config", type=Path, help="a YAML file of flags; those given here win")
    add_flags(parser, "server options", ServerOptions)
    add_flags(parser, "engine options", EngineConfig)
    add_foreign_flags(parser)
    # vLLM's other names
    parser.add_argument("--uvicorn-log-level", dest="log_level", help=argparse.SUPPRESS)
    parser.add_argument(
        "--disable-log-requests",
        "--disable-uvicorn-access-log",
        action=argparse.BooleanOptionalAction,
        help=argparse.SUPPRESS,
    )
    parser.set_defaults(run=_serve, read_yaml=parser.read_yaml)


def _read_flags(args: argparse.Namespace) -> tuple[dict[str, Any], ServerOptions]:
    """The engine's options are not checked yet, as that may write to the log."""
    if args.model and args.model_name:
        raise InputError(f"{args.model_name!r} follows no flag, and --model is given too")
    args.model = args.model or args.model_name
    if args.config:
        from_file = vars(args.read_yaml(args.config))
        args = argparse.Namespace(**from_file | given(args, from_file))
    names = list(args.served_model_name or ())
    if args.model is None and len(names) > 1:  # as in `serve --served-model-name NAME MODEL`
        args.model = names.pop()
    if args.model is None:
        raise InputError("--model is required")
    options = given(args, [field.name for field in dataclasses.fields(ServerOptions)])
    options["api_key"] = tuple(args.api_key or keys_from_environment())
    options["allowed_origins"] = read_origins(args.allowed_origins or ())
    options["served_model_name"] = tuple(dict.fromkeys(names or [args.model]))
    if args.disable_log_requests:
        options["enable_log_requests"] = False
    return given(args) | given(args, FOREIGN_OPTIONS), ServerOptions(**options)


def read_serve_flags(args: argparse.Namespace) -> tuple[EngineConfig, ServerOptions]:
    engine_options, options = _read_flags(args)
    return engine_config(engine_options), options


def _serve(args: argparse.Namespace) -> None:
    engine_options, options = _read_flags(args)
    with server_log(options.log_level, options.log_format):
        config = engine_config(engine_options)
        from fastdeploy_mtp.entrypoints.server.launcher import serve

        serve(config, options)
