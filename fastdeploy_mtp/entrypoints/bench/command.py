"""The flags and reports of `fastdeploy-mtp bench`."""

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdeploy_mtp.chat.messages import Message, read_messages, refuse_images
from fastdeploy_mtp.entrypoints.bench import offline, serve
from fastdeploy_mtp.entrypoints.bench.http_client import Endpoint
from fastdeploy_mtp.entrypoints.bench.workload import load_prompts
from fastdeploy_mtp.entrypoints.flags import ENGINE_OPTIONS, Parser, add_engine_flags, given
from fastdeploy_mtp.entrypoints.llm import LLM
from fastdeploy_mtp.errors import EngineError, InputError
from fastdeploy_mtp.sampling_params import SamplingParams

_PATHS = {"openai-chat": "/v1/chat/completions", "openai": "/v1/completions"}
_FEW_TOKENS = 32
_WARM_UP: list[Message] = [{"role": "user", "content": "Count to twenty."}]

_ENGINE_FLAGS = [name for name in ENGINE_OPTIONS if name != "seed"]  # Ours is for each request.


def add_bench_commands(parser: Parser) -> None:
    commands = parser.add_subparsers(required=True, metavar="BENCHMARK")

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> Parser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(run=run)
        add = own.add_argument
        add("--prompts", "--dataset-path", type=Path, help="a prompt file (default: 16 built in)")
        add("--num-prompts", type=_count, help="how many, spread over the file (default: all)")
        add("--max-tokens", type=_count, default=128, help="the longest answer (default: 128)")
        add("--temperature", type=float, default=0.0, help="(default: 0)")
        add("--seed", type=int, default=0, help="(default: 0)")
        add("--ignore-eos", action="store_true", help="make every answer --max-tokens long")
        add("--repeat", type=_count, default=3, help="rounds, after a warm-up (default: 3)")
        add("--output", "--result-filename", type=_writable, help="write the results as JSON")
        return own

    add = command("serve", _serve, "Measure an OpenAI-compatible server under load.").add_argument
    add("--base-url", help="(default: from --host and --port)")
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, help="(default: %(default)s)")
    add("--backend", choices=_PATHS, help="the API (default: by --endpoint, or openai-chat)")
    # FastDeploy's: the file's form is detected, and all metrics are reported.
    add("--dataset-name", choices=["EB", "EBChat", "sharegpt", "custom"], help=argparse.SUPPRESS)
    add("--percentile-metrics", help=argparse.SUPPRESS)
    add("--endpoint", help="the route, if it is not the API's usual one")
    add("--model", help="(default: the first that the server lists)")
    add("--api-key", help="(default: none is sent)")
    add(
        "--max-concurrency",
        type=_count,
        help="the most requests open at once (default: 1, or no limit with --request-rate)",
    )
    add("--request-rate", type=_positive, default=math.inf, help="Poisson arrivals per second")
    add("--metric-percentiles", type=_percentiles, default=[90, 99], help="(default: 90,99)")
    add("--extra-body", type=_json_object, default={}, help="JSON to add to each request")
    add(
        "--timeout",
        type=_positive,
        default=600,
        help="seconds to wait for a silent server (default: 600)",
    )

    speculation = command("speculation", _speculation, "Compare speculation with plain decoding.")
    speculation.add_argument("--plot", type=_writable, help="write a .png, .svg or .pdf")
    add_engine_flags(speculation, _ENGINE_FLAGS)
    add_engine_flags(
        command("throughput", _throughput, "Answer all prompts at once, offline."), _ENGINE_FLAGS
    )


def _serve(args: argparse.Namespace) -> None:
    prompts = load_prompts(args.prompts, args.num_prompts)
    host = f"[{args.host}]" if ":" in args.host else args.host
    timeout = min(args.timeout, 1e6)
    endpoint = Endpoint(args.base_url or f"http://{host}:{args.port}", args.api_key, timeout)
    shared = {
        "model": args.model or endpoint.first_model(),
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
        "seed": args.seed,
        "stream": True,
        "stream_options": {"include_usage": True},
        **({"ignore_eos": True} if args.ignore_eos else {}),
        **args.extra_body,
    }

    path = args.endpoint or _PATHS[args.backend or "openai-chat"]

    def body(messages: Sequence[Message]) -> dict[str, Any]:
        if args.backend == "openai-chat" or (not args.backend and "chat" in path):
            return {"messages": messages, **shared}
        refuse_images(turns := read_messages(messages), "images need the chat API")
        return {"prompt": "\n\n".join(turn.text for turn in turns), **shared}

    concurrency = args.max_concurrency or (1 if args.request_rate == math.inf else len(prompts))
    traffic = serve.Traffic(
        path, [body(p.messages) for p in prompts], concurrency, args.request_rate
    )
    serve.warm_up(endpoint, path, body(_WARM_UP))
    rounds, errors = [], []
    for number in range(args.repeat):
        timings, duration = serve.send(endpoint, traffic, args.seed + number)
        rounds.append(serve.summarize(timings, duration, args.metric_percentiles))
        errors += [each.error for each in timings if each.error]
    _report(args, rounds, {"model_id": shared["model"], "max_concurrency": concurrency})
    if errors:
        raise EngineError(f"{len(errors)} requests failed. The first: {errors[0]}")


def _throughput(args: argparse.Namespace) -> None:
    prompts, params = load_prompts(args.prompts, args.num_prompts), _params(args)
    with LLM(**given(args)) as llm:
        offline.warm_up(llm)
        rounds = [offline.measure_throughput(llm, prompts, params) for _ in range(args.repeat)]
    _report(args, rounds, {"model_id": args.model})


def _speculation(args: argparse.Namespace) -> None:
    prompts, params = load_prompts(args.prompts, args.num_prompts), _params(args)
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot must end in .png, .svg or .pdf, unlike {args.plot}")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: pip install 'fastdeploy-mtp[plot]'")
    # Both engines are alive at once, and one stream needs little of the KV pool.
    options: dict[str, Any] = {"max_num_seqs": 1, **given(args)}
    plain_options: dict[str, Any] = {**options, "speculative_config": {"method": "none"}}
    with (
        LLM(**options) as speculating,
        LLM(**plain_options) as plain,
    ):
        gains = offline.measure_speculation(plain, speculating, prompts * args.repeat, params)
    print(offline.speculation_table(gains))
    is_equal = gains[offline.ALL].outputs_equal
    print(f"The outputs {'were identical' if is_equal else 'differed'}.")
    if args.max_tokens < _FEW_TOKENS:
        print("Answers this short cannot be timed well; raise --max-tokens.")
    categories = {name: dataclasses.asdict(gain) for name, gain in gains.items()}
    _write(args.output, {"model_id": args.model, "categories": categories})
    if args.plot:
        offline.plot_speculation(gains, Path(args.model).name, args.plot)


def _params(args: argparse.Namespace) -> SamplingParams:
    return SamplingParams(**given(args, ["max_tokens", "temperature", "seed", "ignore_eos"]))


def _report(
    args: argparse.Namespace, rounds: Sequence[Mapping[str, float]], about: Mapping[str, Any]
) -> None:
    columns = {key: [each[key] for each in rounds if key in each] for key in rounds[0]}
    medians = {key: statistics.median_low(values) for key, values in columns.items()}
    print(f"{'':24}{'median':>12}{'least':>12}{'most':>12}  of {len(rounds)} rounds")
    for key, values in columns.items():
        digits = 0 if isinstance(medians[key], int) else 2
        shown = (f"{value:12,.{digits}f}" for value in (medians[key], min(values), max(values)))
        print(f"{key:24}{''.join(shown)}")
    _write(args.output, {**about, **medians, "rounds": rounds})


def _write(path: Path | None, results: Mapping[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n")


def _checked(parse: Callable[[str], Any], holds: Callable[[Any], bool], wanted: str) -> Any:
    def convert(text: str) -> Any:
        try:
            if holds(value := parse(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return convert


def _can_write(path: Path) -> bool:
    return not path.is_dir() and path.parent.is_dir() and os.access(path.parent, os.W_OK)


_count = _checked(int, lambda value: value > 0, "a whole number above 0")
_positive = _checked(float, lambda value: value > 0, "a number above 0")
_writable = _checked(Path, _can_write, "a file that can be written")
_json_object = _checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")
_percentiles = _checked(
    lambda text: list(map(float, text.split(","))),
    lambda values: all(0 <= each <= 100 for each in values),
    "a list such as 50,99",
)
