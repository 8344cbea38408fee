"""vLLM's and FastDeploy's options that are not ours by name. Flags and keywords take the same."""

import argparse
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastdeploy_mtp.config import FP8, INT8, EngineConfig
from fastdeploy_mtp.entrypoints.flags import flag
from fastdeploy_mtp.errors import InputError

_MEANINGLESS = {
    "the processes talk over private sockets": ["engine_worker_queue_port", "cache_queue_port"],
    "prefill and decode share one KV pool": ["kv_cache_ratio", "static_decode_blocks"],
    "preempted requests are recomputed": ["swap_space"],
    "prompts are always chunked, by measured time": [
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
        "compilation_config",
        "max_seq_len_to_capture",
    ],
    "ranks are always summed by paddle.distributed": [
        "enable_custom_all_reduce",
        "disable_custom_all_reduce",
    ],
    "one process serves HTTP": ["workers"],
    "there is one loader": ["load_choices"],
    "no code from a model folder is run": ["trust_remote_code"],
    "statistics are only on /metrics": ["disable_log_stats"],
    "requests can always ask for it": [
        "enable_logprob",
        "enable_auto_tool_choice",
        "guided_decoding_backend",
    ],
    "replies always have it": ["enable_request_id_headers", "enable_prompt_tokens_details"],
    "a request's text is never logged": ["max_log_len"],
    "there are no such pages": ["disable_fastapi_docs"],
    "only a slow load shows its progress": ["use_tqdm_on_load"],
    "guided JSON has fixed spacing": ["guided_decoding_disable_any_whitespace"],
}
_SWITCH_WORDS = ("enable", "disable", "enforce", "trust", "cudagraph", "tqdm", "skip")
_KV_CACHE_DTYPES = {
    "auto": None,
    **dict.fromkeys(["fp8", "fp8_e4m3"], FP8),
    "int8": INT8,
    **dict.fromkeys(["float16", "bfloat16"], "none"),
}
_BACKENDS = ("cpu", "cuda")
_HALF = ("half", "float16")
# The values that can be honoured. Most ask for what happens anyway.
_ONLY: dict[str, Sequence[str]] = {
    "data_parallel_size": ["1"],
    "splitwise_role": ["mixed"],
    "scheduler_name": ["local"],
    "scheduling_policy": ["fcfs", "priority"],
    "max_waiting_time": ["-1"],
    "tokenizer_mode": ["auto", "hf"],
    "task": ["auto", "generate"],
    "runner": ["auto", "generate"],
    "cpu_offload_gb": ["0", "0.0"],
    "max_logprobs": [str(count) for count in range(21)],
    "device": ["auto", *_BACKENDS],
    "hf_overrides": ["{}"],
    "tokenizer_revision": ["main"],
    **dict.fromkeys(["enable_lora", "enable_sleep_mode", "skip_tokenizer_init"], ("False",)),
    "dtype": ["auto", "bfloat16", *_HALF],
    "kv_cache_dtype": list(_KV_CACHE_DTYPES),
}
FOREIGN_OPTIONS = [*_ONLY, *(name for names in _MEANINGLESS.values() for name in names)]

logger = logging.getLogger("fastdeploy_mtp")


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    for name in FOREIGN_OPTIONS:
        is_switch = any(word in name.split("_") for word in _SWITCH_WORDS)
        action = argparse.BooleanOptionalAction if is_switch else "store"
        parser.add_argument(flag(name), action=action, help=argparse.SUPPRESS)


def engine_config(options: Mapping[str, Any], spell: Callable[[str], str] = flag) -> EngineConfig:
    """From our options and the others together. Messages `spell` an option as its user did."""
    own = {name: value for name, value in options.items() if name not in FOREIGN_OPTIONS}
    foreign = {
        name: str(value).removeprefix("torch.")
        for name, value in options.items()
        if name not in own and value is not None
    }
    for name, values in _ONLY.items():
        if foreign.get(name, values[0]) not in values:
            known = " or ".join(values) if len(values) < 10 else f"up to {values[-1]}"
            raise InputError(f"{spell(name)} {foreign[name]} is not supported, only {known}")
    if foreign.get("device") in _BACKENDS and own.get("backend") is None:
        own["backend"] = foreign["device"]
    if kv_type := _KV_CACHE_DTYPES[foreign.get("kv_cache_dtype", "auto")]:
        if own.get("kv_cache_quant_type") not in (None, kv_type):
            raise InputError(
                f"{spell('kv_cache_dtype')} and {spell('kv_cache_quant_type')} disagree"
            )
        own["kv_cache_quant_type"] = kv_type
    config = EngineConfig.from_options(own)
    if foreign.get("dtype") in _HALF:
        logger.warning("%s asks for 16-bit weights, which are bf16 here.", spell("dtype"))
    for reason, names in _MEANINGLESS.items():
        for name in filter(foreign.__contains__, names):
            logger.warning("%s has no meaning here: %s.", spell(name), reason)
    return config
