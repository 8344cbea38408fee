"""The flags and report of `fastdeploy-mtp calibrate`."""

import argparse
import shlex
import sys
import time
from pathlib import Path

from fastdeploy_mtp.config import INT8, KV_QUANT_TYPES, EngineConfig
from fastdeploy_mtp.entrypoints.flags import DEVICE_OPTIONS, add_engine_flags, given
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.host import duration

_OPTIONS = [
    "model",
    "base_model",
    *DEVICE_OPTIONS,
    "quantization",
    "speculative_config",
    "max_model_len",
    "revision",
    "download_dir",
]


def add_calibrate_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_calibrate)
    add_engine_flags(parser, _OPTIONS)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file for the scales")
    parser.add_argument(
        "--prompts",
        type=Path,
        help="a file of prompts to calibrate on (default: the model writes them)",
    )
    parser.add_argument(
        "--kv-cache-quant-type",
        choices=KV_QUANT_TYPES,
        default=INT8,
        help="the type to fit scales for (default: int8)",
    )
    parser.add_argument(
        "--granularity",
        choices=["channel", "head"],
        default="channel",
        help="one scale for each channel, or for each KV head (default: channel)",
    )
    parser.add_argument(
        "--zero-points",
        action=argparse.BooleanOptionalAction,
        help="store an offset beside each scale (default: on for int8)",
    )
    parser.add_argument(
        "--max-loss",
        type=float,
        metavar="PERCENT",
        help="fail above this expected rise in perplexity (default: 1 for int8, 2 for FP8)",
    )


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
    config = EngineConfig.from_options(given(args, _OPTIONS))
    started = time.monotonic()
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
    print(f"Calibrating took {duration(time.monotonic() - started)}.")
    if not report.loss <= limit / 100:
        sys.exit(f"error: the loss is above --max-loss, so {args.output} was not written")
    print(f"Wrote {args.output}. Serve with --kv-cache-scales {shlex.quote(str(args.output))}")
