"""The flags of `fastdeploy-mtp serve`."""

import argparse
import dataclasses
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.flags import Parser, add_flags, given
from fastdeploy_mtp.entrypoints.server.foreign_flags import add_foreign_flags, check_foreign_flags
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
    parser.set_defaults(run=_serve, read_yaml=parser.read_yaml)


def read_serve_flags(args: argparse.Namespace) -> tuple[EngineConfig, ServerOptions]:
    if args.model and args.model_name:
        raise InputError(f"{args.model_name!r} follows no flag, and --model is given too")
    args.model = args.model or args.model_name
    if args.config:
        from_file = vars(args.read_yaml(args.config))
        args = argparse.Namespace(**from_file | given(args, from_file))
    if args.model is None:
        raise InputError("--model is required")
    check_foreign_flags(args)
    options = given(args, [field.name for field in dataclasses.fields(ServerOptions)])
    options["api_key"] = tuple(args.api_key or keys_from_environment())
    options["allowed_origins"] = read_origins(args.allowed_origins or ())
    return EngineConfig.from_options(given(args)), ServerOptions(**options)


def _serve(args: argparse.Namespace) -> None:
    config, options = read_serve_flags(args)
    from fastdeploy_mtp.entrypoints.server.launcher import serve

    serve(config, options)
