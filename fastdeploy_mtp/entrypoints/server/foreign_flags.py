"""Other servers' flags that may be left in a command line. Any other flag is refused by name."""

import argparse
import logging

from fastdeploy_mtp.entrypoints.flags import flag
from fastdeploy_mtp.errors import InputError

_MEANINGLESS = {
    "the processes talk over private sockets": ["engine_worker_queue_port", "cache_queue_port"],
    "prefill and decode share one KV pool": ["kv_cache_ratio", "static_decode_blocks"],
    "preempted requests are recomputed": ["swap_space"],
    "prompts are always chunked, in order of arrival": [
        "enable_chunked_prefill",
        "max_num_partial_prefills",
        "max_long_partial_prefills",
        "long_prefill_token_threshold",
    ],
    "passes are always recorded and warmed up": [
        "use_warmup",
        "use_cudagraph",
        "graph_optimization_config",
        "enforce_eager",
    ],
    "ranks are always summed by paddle.distributed": [
        "enable_custom_all_reduce",
        "disable_custom_all_reduce",
    ],
    "one process serves HTTP": ["workers"],
    "there is one loader": ["load_choices"],
    "no code from a model folder is run": ["trust_remote_code"],
    "requests are not logged": ["disable_log_requests", "disable_log_stats"],
    "requests can always ask for it": [
        "enable_logprob",
        "enable_auto_tool_choice",
        "guided_decoding_backend",
    ],
    "guided JSON has fixed spacing": ["guided_decoding_disable_any_whitespace"],
}
_SWITCH_WORDS = ("enable", "disable", "enforce", "trust", "cudagraph")
# At these values they ask for what happens anyway.
_ONLY = {
    "data_parallel_size": ["1"],
    "splitwise_role": ["mixed"],
    "scheduler_name": ["local"],
    "max_waiting_time": ["-1"],
    "dtype": ["auto", "bfloat16"],
    "kv_cache_dtype": ["auto"],
    "revision": ["main", "master"],
}

logger = logging.getLogger("fastdeploy_mtp")


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    for name in [*_ONLY, "tokenizer", *(each for names in _MEANINGLESS.values() for each in names)]:
        is_switch = any(word in name.split("_") for word in _SWITCH_WORDS)
        action = argparse.BooleanOptionalAction if is_switch else "store"
        parser.add_argument(flag(name), action=action, help=argparse.SUPPRESS)


def check_foreign_flags(args: argparse.Namespace) -> None:
    for name, values in {**_ONLY, "tokenizer": [args.model]}.items():
        if (given := getattr(args, name)) not in (None, *values):
            raise InputError(f"{flag(name)} {given} is not supported, only {' or '.join(values)}")
    for reason, names in _MEANINGLESS.items():
        for name in names:
            if getattr(args, name) is not None:
                logger.warning("%s has no meaning here: %s.", flag(name), reason)
