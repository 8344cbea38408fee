"""Every engine option, defined once. The LLM keywords and the command-line flags come from here."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from fastdeploy_mtp.errors import InputError

MAX_SPECULATIVE_TOKENS = 64
BLOCK_SIZE_UNIT = 16
INT8, FP8 = KV_QUANT_TYPES = ("int8", "float8_e4m3fn")
WEIGHT_BITS = {"wint8": 8, "wint4": 4}
_LONGEST_LINK_TIMEOUT = 3600
_JSON_OPTIONS = {
    "speculative_config": '{"model": "DRAFTER"} or {"method": "none"}',
    "default_chat_template_kwargs": '{"enable_thinking": false}',
    "limit_mm_per_prompt": '{"image": 4}',
    "mm_processor_kwargs": '{"max_pixels": 1000000}',
    "override_generation_config": '{"temperature": 0.5}',
}
_VLLM_SPECULATIVE_KEYS = {
    "prompt_lookup_min": "min_ngram_size",
    "prompt_lookup_max": "max_ngram_size",
}
_LENGTH_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}
_DEFAULT_MAX_IMAGES = 32
MEDIA_KINDS = ("image", "video", "audio")

# Field types that msgspec checks when it reads a file.
Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


def option(default: Any, description: str, takes_several: bool = False) -> Any:
    """If it `takes_several`, one flag may be followed by several values."""
    return field(default=default, metadata={"help": description, "takes_several": takes_several})


def refuse_unknown(kind: str, given: Iterable[str], known: list[str], advice: str = "") -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name)[:200], known, n=1)
            advice = advice or f"Known: {', '.join(known)}."
            hint = f"Did you mean {close[0]!r}?" if close else advice
            raise InputError(f"{kind} {name!r:.200} is not supported. {hint}")


# Each speculative method, with the modules in speculative/proposers that draft for it. They run in
# this order, so the cheapest comes first: its sure drafts can spare the others some work.
PROPOSERS: dict[str, tuple[str, ...]] = {
    "auto": ("suffix", "mtp", "eagle3", "dflash", "draft_model"),
    "mtp": ("mtp",),
    "eagle3": ("suffix", "eagle3"),
    "dflash": ("suffix", "dflash"),
    "draft_model": ("suffix", "draft_model"),
    "suffix": ("suffix",),
    "ngram": ("suffix",),
    "ngram_match": ("suffix",),
    "none": (),
    "naive": (),
}
_NEED_A_MODEL = ("eagle3", "dflash", "draft_model")
# vLLM's names for formats, with the modules in chat/formats that declare them
TOOL_CALL_PARSERS = {
    **dict.fromkeys(["hermes", "ernie45"], "hermes"),
    **dict.fromkeys(["qwen3_coder", "qwen3_xml"], "qwen3_coder"),
    **dict.fromkeys(["glm45", "glm47"], "glm"),
    "deepseek_v3": "deepseek_v3",
    "deepseek_v31": "deepseek_v31",
    "gemma4": "gemma4",
    "llama3_json": "llama3",
    "mistral": "mistral",
    "openai": "harmony",
    "smollm2": "smollm2",
}
REASONING_PARSERS = {
    **dict.fromkeys(["think", "qwen3", "glm45", "glm47"], "think"),
    **dict.fromkeys(["deepseek", "deepseek_r1", "deepseek_v3"], "think"),
    "ernie45": "ernie",
    "mistral": "mistral",
    "gemma4": "gemma4",
    "openai_gptoss": "harmony",
}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str = "auto"
    model: str | None = None
    num_speculative_tokens: int | None = None
    adaptive: bool = True
    min_ngram_size: int = 1
    max_ngram_size: int = 32
    suffix_cache_tokens: int = 0
    # vLLM's keys for a draft model
    max_model_len: Size | None = None
    draft_tensor_parallel_size: int = 1
    # FastDeploy's other keys
    num_model_steps: int = MAX_SPECULATIVE_TOKENS
    mtp_strategy: str = "default"
    quantization: str = "wint8"
    verify_strategy: str = "target_match"
    benchmark_mode: bool = False
    # Between pipeline stages
    prune: bool | None = None
    probe: str | None = None
    prune_below: float | None = None

    def __post_init__(self) -> None:
        refuse_unknown("speculative method", [self.method], list(PROPOSERS))
        refuse_unknown("mtp_strategy", [self.mtp_strategy], ["default", "with_ngram"])
        precisions = [*WEIGHT_BITS, "bf16"]
        refuse_unknown("speculative quantization", [self.quantization.lower()], precisions)
        if not (self.model and "draft_model" in self.proposers):
            self.refuse_draft_model_keys()
        if self.draft_tensor_parallel_size != 1:
            raise InputError("draft_tensor_parallel_size can only be 1")
        if self.verify_strategy != "target_match":
            raise InputError(
                f"verify_strategy {self.verify_strategy!r} is not supported: only target_match "
                "leaves the output unchanged"
            )
        for name in ("num_speculative_tokens", "num_model_steps"):
            value = getattr(self, name)
            if value is not None and not 0 < value <= MAX_SPECULATIVE_TOKENS:
                raise InputError(
                    f"{name} must be from 1 to {MAX_SPECULATIVE_TOKENS}, not {value}; "
                    '{"method": "none"} turns speculation off'
                )
        if not 1 <= self.min_ngram_size <= self.max_ngram_size:
            raise InputError("min_ngram_size must be at least 1, and at most max_ngram_size")
        if self.suffix_cache_tokens < 0:
            raise InputError("suffix_cache_tokens must be at least 0")
        if self.suffix_cache_tokens and "suffix" not in self.proposers:
            raise InputError(f'suffix_cache_tokens does nothing with method "{self.method}"')
        if self.method in _NEED_A_MODEL and not self.model:
            raise InputError(f'method "{self.method}" needs "model": the drafter\'s folder or name')
        if self.model is not None and not (self.uses_head or self.method in _NEED_A_MODEL):
            raise InputError(f'speculative_config names a model, but its method is "{self.method}"')
        if self.probe is not None and not self.probe.strip():
            raise InputError("probe is empty; give a file or a folder")
        if self.prune_below is not None and not 0 < self.prune_below < 1:
            raise InputError(f"prune_below must be between 0 and 1, not {self.prune_below}")
        if self.asks_for_pruning and self.prune is False:
            raise InputError('probe and prune_below do nothing while "prune" is false')
        if self.asks_for_pruning and not self.max_drafts:
            raise InputError(f'method "{self.method}" has no drafts to prune')

    def refuse_draft_model_keys(self) -> None:
        if self.max_model_len:
            raise InputError("max_model_len in speculative_config is only for a draft model")
        if self.quantization.lower() != "wint8":
            raise InputError(
                f"speculative quantization {self.quantization!r} is only for a draft model: heads "
                "are wint8"
            )

    @property
    def asks_for_pruning(self) -> bool:
        return bool(self.prune or self.probe or self.prune_below)

    @property
    def may_prune(self) -> bool:
        """The budget leaves out by itself most of what a probe would, at less cost."""
        by_default = self.prune is None and not self.adaptive and self.max_drafts > 0
        return self.asks_for_pruning or by_default

    @property
    def proposers(self) -> tuple[str, ...]:
        with_ngram = self.method == "mtp" and self.mtp_strategy == "with_ngram"
        return ("suffix",) * with_ngram + PROPOSERS[self.method]

    @property
    def uses_head(self) -> bool:
        return "mtp" in self.proposers

    @property
    def max_drafts(self) -> int:
        if not self.proposers:
            return 0
        return self.num_speculative_tokens or (16 if self.adaptive else 4)


@dataclass(frozen=True)
class DeviceOptions:
    """The options whose defaults come from the back end. These values suit a CPU."""

    max_num_seqs: int = 32
    max_num_batched_tokens: int = 512
    gpu_memory_utilization: float = 0.5
    async_scheduling: bool = False


CPU_DEFAULTS = DeviceOptions()


@dataclass(frozen=True)
class EngineConfig:
    model: str = field(
        metadata={"help": "a Hugging Face name, a GGUF file, or a model's or LoRA adapter's folder"}
    )
    backend: str = option(
        "auto",
        "cpu, cuda, xpu, portable or a plug-in; auto is what Paddle was built for",
    )
    cpu_isa: str | None = option(
        None,
        "the kernels: avx512, avx512_vnni, avx512_bw, avx2, neon_i8mm, neon_dotprod or plain "
        "(default: the best)",
    )
    num_threads: int | None = option(None, "kernel threads (default: the usable physical cores)")
    quantization: str | None = option(
        None,
        "wint8 or wint4 for 8- or 4-bit weights, or FastDeploy's mix_quant JSON (default: bf16)",
    )
    kv_cache_quant_type: str | None = option(
        None, "int8 or float8_e4m3fn for an 8-bit KV cache, or none (default: the model's, or none)"
    )
    kv_cache_scales: str | None = option(
        None,
        "a file or folder of 8-bit KV scales (default: the model's own, or the bundled ones)",
    )
    speculative_config: SpeculativeConfig = option(
        SpeculativeConfig(),
        'speculative decoding, as JSON such as {"method": "none"}. "model" names a drafter: '
        "a smaller model, or an MTP, EAGLE-3 or DFlash head. "
        f"The methods are {', '.join(PROPOSERS)}",
    )
    max_model_len: int | None = option(
        None, "the most tokens in a prompt plus its output (default: the model's)"
    )
    max_num_seqs: int | None = option(
        None, "the most requests that run at once (default: 32 on a CPU, more on a card)"
    )
    max_num_batched_tokens: int | None = option(
        None, "the most tokens that one step computes (default: 512 on a CPU, 2048 on a card)"
    )
    block_size: int = option(64, f"tokens in a KV block, a multiple of {BLOCK_SIZE_UNIT}")
    gpu_memory_utilization: float | None = option(
        None,
        "the share of the memory left free by the weights that the KV pool may take "
        "(default: 0.5 on a CPU, 0.9 on a card)",
    )
    num_gpu_blocks_override: int | None = option(None, "the KV pool's size in blocks")
    enable_prefix_caching: bool = option(True, "reuse the KV of prompts that begin alike")
    chat_template: str | None = option(None, "a Jinja file or text (default: the model's)")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, 'variables for the chat template, as JSON such as {"enable_thinking": false}'
    )
    tool_call_parser: str = option(
        "auto",
        f"how the model calls tools: {', '.join(TOOL_CALL_PARSERS)}, or auto for the chat "
        "template's way",
    )
    reasoning_parser: str | None = option(
        None,
        "think, ernie45, mistral, gemma4 or openai_gptoss separates thoughts from the answer, none "
        "does not, and auto decides by the model (default: auto in the server, else none)",
    )
    pipeline_parallel_size: int = option(1, "split the model's layers into this many stages")
    pipeline_layers: str | None = option(
        None, "each stage's number of layers, such as 11,19 (default: balanced by memory)"
    )
    tensor_parallel_size: int = option(1, "split each layer over this many workers")
    distributed_executor_backend: str = option(
        "mp", "mp starts the workers on this machine, ray on a Ray cluster"
    )
    link_timeout: float = option(10.0, "seconds after which a silent worker counts as lost")
    base_model: str | None = option(
        None, "the base of the LoRA adapter that model names (default: the one in its config)"
    )
    limit_mm_per_prompt: dict[str, Count] | None = option(
        None,
        'the most images in a prompt, as JSON. With {"image": 0} the image encoder is not loaded '
        f"(default: {_DEFAULT_MAX_IMAGES})",
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, 'overrides how the model resizes images, as JSON such as {"max_pixels": 1000000}'
    )
    allowed_media_domains: tuple[str, ...] = option(
        (), "the hosts that images may be fetched from (default: none)", takes_several=True
    )
    allowed_local_media_path: str | None = option(
        None, "the folder that images may be read from (default: none)"
    )
    load_format: str = option("auto", "dummy makes random weights, and reads or downloads none")
    async_scheduling: bool | None = option(
        None, "plan each step while the one before it runs (default: on a card)"
    )
    revision: str | None = option(None, "the model's branch, tag or commit on Hugging Face")
    download_dir: str | None = option(
        None, "where models are downloaded (default: Hugging Face's cache)"
    )
    tokenizer: str | None = option(
        None, "a folder or name with the tokenizer (default: the model's)"
    )
    seed: int | None = option(None, "fixes the seeds of requests that have none (default: random)")
    generation_config: str = option("auto", "vllm leaves out the model's own sampling defaults")
    override_generation_config: dict[str, Any] | None = option(
        None, 'sampling defaults in place of the model\'s, as JSON such as {"temperature": 0.5}'
    )

    def __post_init__(self) -> None:
        if not self.model.strip():
            raise InputError("model is empty; give a Hugging Face name or a folder")
        if self.base_model is not None and not self.base_model.strip():
            raise InputError("base_model is empty; give a Hugging Face name or a folder")
        for name, value in vars(self).items():
            if type(value) is int and value < 1 and name != "seed":
                raise InputError(f"{name} must be at least 1, not {value}")
        if self.max_model_len == 1:
            raise InputError("max_model_len must be at least 2: a prompt token and an output token")
        if self.block_size % BLOCK_SIZE_UNIT:
            raise InputError(
                f"block_size must be a multiple of {BLOCK_SIZE_UNIT}, not {self.block_size}"
            )
        if not 0 < self.device_options().gpu_memory_utilization <= 1:
            raise InputError("gpu_memory_utilization must be above 0 and at most 1")
        for name in ("revision", "download_dir", "tokenizer"):
            if getattr(self, name) == "":
                raise InputError(f"{name} is empty")
        refuse_unknown("generation_config", [self.generation_config], ["auto", "vllm"])
        refuse_unknown("load_format", [self.load_format], ["auto", "safetensors", "gguf", "dummy"])
        if self.quantization not in (None, *WEIGHT_BITS) and "{" not in str(self.quantization):
            raise InputError(
                f"quantization {self.quantization!r} is not supported, only wint8 and wint4"
            )
        if self.kv_cache_quant_type is not None:
            refuse_unknown(
                "kv_cache_quant_type", [self.kv_cache_quant_type], [*KV_QUANT_TYPES, "none"]
            )
        refuse_unknown("tool_call_parser", [self.tool_call_parser], ["auto", *TOOL_CALL_PARSERS])
        if self.reasoning_parser is not None:
            parsers = ["auto", "none", *REASONING_PARSERS]
            refuse_unknown("reasoning_parser", [self.reasoning_parser], parsers)
        if self.kv_cache_scales == "":
            raise InputError("kv_cache_scales is empty; give a file or a folder")
        if self.kv_cache_scales and self.kv_cache_quant_type == "none":
            raise InputError('kv_cache_scales is given, but kv_cache_quant_type is "none"')
        self._check_split()
        self._check_media()

    def _check_media(self) -> None:
        limits = self.limit_mm_per_prompt or {}
        refuse_unknown("limit_mm_per_prompt key", limits, list(MEDIA_KINDS))
        for kind, count in limits.items():
            if count and kind != "image":
                raise InputError(f"{kind} is not supported, so limit_mm_per_prompt must give it 0")
        for host in self.allowed_media_domains:
            if not re.fullmatch(r"[\w.-]+|\[?[0-9a-fA-F]*(:[0-9a-fA-F.]*){2,}\]?", host):
                raise InputError(
                    f"allowed_media_domains takes hosts such as example.com, not {host!r:.200}"
                )
        if self.allowed_local_media_path == "":
            raise InputError("allowed_local_media_path is empty; give a folder")

    def _check_split(self) -> None:
        executor, stages = self.distributed_executor_backend, self.pipeline_parallel_size
        refuse_unknown("distributed_executor_backend", [executor], ["mp", "ray"])
        if executor == "ray" and self.num_workers == 1:
            raise InputError("ray needs pipeline_parallel_size or tensor_parallel_size above 1")
        if not 1 <= self.link_timeout <= _LONGEST_LINK_TIMEOUT:
            raise InputError(f"link_timeout must be from 1 to {_LONGEST_LINK_TIMEOUT} seconds")
        if self.stage_sizes and len(self.stage_sizes) != stages:
            raise InputError(
                f"pipeline_layers {self.pipeline_layers} needs one number for each stage, and "
                f"pipeline_parallel_size is {stages}"
            )
        if self.speculative_config.asks_for_pruning and stages == 1:
            raise InputError("drafts are pruned between stages, so set pipeline_parallel_size")
        if self.async_scheduling and stages > 1:
            raise InputError(
                "async_scheduling does not go with pipeline_parallel_size, which already keeps a "
                "step under way for each stage"
            )

    def device_options(self, defaults: DeviceOptions = CPU_DEFAULTS) -> DeviceOptions:
        """Those that were given, and otherwise the back end's `defaults`."""
        if self.pipeline_parallel_size > 1:
            defaults = dataclasses.replace(defaults, async_scheduling=False)
        given = {name: getattr(self, name) for name in _field_names(DeviceOptions)}
        return dataclasses.replace(defaults, **_plain_values(given))

    @property
    def has_dummy_weights(self) -> bool:
        return self.load_format == "dummy"

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", _DEFAULT_MAX_IMAGES)

    @property
    def num_workers(self) -> int:
        return self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def stage_sizes(self) -> list[int]:
        if self.pipeline_layers is None:
            return []
        words = [word.strip() for word in self.pipeline_layers.split(",")]
        if not all(re.fullmatch("[1-9][0-9]{0,5}", word) for word in words):
            raise InputError(
                "pipeline_layers must be numbers above 0, such as 11,19, not "
                f"{self.pipeline_layers!r:.200}"
            )
        return list(map(int, words))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "EngineConfig":
        """Checks names and types. None means the default; JSON options may be text or dicts."""
        refuse_unknown("option", options, _field_names(cls))
        values = _plain_values(options)
        for name in ("max_model_len", "max_num_batched_tokens"):
            if name in values:
                values[name] = _read_length(name, values[name])
        if isinstance(values.get("quantization"), dict):
            values["quantization"] = json.dumps(values["quantization"], default=repr)
        if isinstance(values.get("pipeline_layers"), list | tuple):
            values["pipeline_layers"] = ",".join(map(str, values["pipeline_layers"]))
        if isinstance(values.get("allowed_media_domains"), str):
            values["allowed_media_domains"] = [values["allowed_media_domains"]]
        for name, example in _JSON_OPTIONS.items():
            if isinstance(values.get(name), str):
                try:
                    values[name] = msgspec.json.decode(values[name])
                except msgspec.DecodeError as error:
                    raise InputError(
                        f"{name} is not valid JSON such as {example}: {error}"
                    ) from None
        speculative = values.get("speculative_config", {})
        if isinstance(speculative, Mapping):
            speculative = {_VLLM_SPECULATIVE_KEYS.get(k, k): v for k, v in speculative.items()}
            refuse_unknown("speculative_config key", speculative, _field_names(SpeculativeConfig))
            is_off = speculative.get("method", "auto") is None  # as in FastDeploy
            speculative = _plain_values(speculative) | ({"method": "none"} if is_off else {})
        try:
            return msgspec.convert({**values, "speculative_config": speculative}, cls)
        except msgspec.ValidationError as error:
            reason = error.__cause__ if isinstance(error.__cause__, InputError) else error
            raise InputError(str(reason).replace("$.", "")) from None


def _read_length(name: str, given: object) -> object:
    """As in vLLM, 4k is 4,000 and 4K is 4,096. `auto` and -1 ask for the longest context."""
    if name == "max_model_len" and given in ("auto", "-1", -1):
        return None
    if not isinstance(given, str):
        return given
    if not (parts := re.fullmatch(r"(-?\d{1,12}|\d{1,12}\.\d+(?=[km]))([kKmM]?)", given.strip())):
        raise InputError(f"{name} must be a number such as 4096, 4K or 4k, not {given!r:.80}")
    return round(float(parts[1]) * _LENGTH_UNITS[parts[2]])


def _field_names(cls: type) -> list[str]:
    return [each.name for each in dataclasses.fields(cls)]


def _plain_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }
