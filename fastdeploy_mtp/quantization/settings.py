"""What a `quantization_config` asks for, in FastDeploy's words or compressed-tensors'."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from fastdeploy_mtp.config import (
    FP8,
    INT8,
    KV_QUANT_TYPES,
    WEIGHT_BITS,
    EngineConfig,
    Size,
    refuse_unknown,
)
from fastdeploy_mtp.errors import InputError

_WEIGHT_KEYS = ("quantization", "dense_quant_type", "moe_quant_type")
_KV_KEYS = ("kv_cache_quant_type", "is_channel_wise", "has_zero_point")
_FP8_NAMES = (["FP8"], ["MODELOPT", "FP8"], ["MODELOPT", "FP8_PER_CHANNEL_PER_TOKEN"])


class Precision(NamedTuple):
    """Bits per weight."""

    dense: int = 16
    experts: int = 16

    @property
    def fine(self) -> int:
        """For what is too sensitive for 4 bits, such as the vocabulary."""
        return max(8, self.dense)

    def __str__(self) -> str:
        dense, experts = ("bf16" if bits == 16 else f"wint{bits}" for bits in self)
        return f"{dense} weights" + f" with {experts} experts" * (experts != dense)


BF16, WINT8, WINT4 = Precision(), Precision(8, 8), Precision(4, 4)


@dataclass(frozen=True)
class Quantization:
    precision: Precision = BF16
    kv_cache_quant_type: str | None = None
    # What FastDeploy's scale tensors are declared to be. None leaves it to the tensors.
    is_channel_wise: bool | None = None
    has_zero_point: bool | None = None
    scheme_type: str | None = None  # the cache type that compressed-tensors made its scales for
    fp8_block: tuple[int, int] | None = None  # the stored weights that share a scale
    integer_method: str | None = None  # awq, gptq, gptq_v2 or compressed-tensors
    group_sizes: frozenset[int | None] | None = (
        None  # that the latter declares; None is a whole row
    )


def parse_stored_quantization(settings: Mapping[str, Any]) -> Quantization:
    """Beside FP8 weights the others become wint8, as all do if they are quantised anew."""
    groups = [
        group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()
    ]
    if _names(settings) == ["MXFP4"]:
        return Quantization()  # Only experts are, and they are served as they are stored.
    if _names(settings) in (["AWQ"], ["GPTQ"]):
        return Quantization(integer_method=_integer_method(settings))
    if _names(settings) == ["COMPRESSED-TENSORS"] and any(g.get("type") == "int" for g in groups):
        _check_compressed_integers(groups, settings)
        scheme = settings.get("kv_cache_scheme")
        kv = _parse_kv_cache_scheme(scheme) if scheme else Quantization()
        sizes = frozenset(
            g.get("group_size") if g.get("strategy") == "group" else None for g in groups
        )
        return replace(kv, integer_method="compressed-tensors", group_sizes=sizes)
    if _names(settings) in _FP8_NAMES:
        block, kv = settings.get("weight_block_size"), Quantization()
    elif _names(settings) == ["COMPRESSED-TENSORS"] and _are_plain_fp8(groups, settings):
        block, scheme = groups[0].get("block_structure"), settings.get("kv_cache_scheme")
        kv = _parse_kv_cache_scheme(scheme) if scheme else Quantization()
    else:
        return parse_quantization(settings)
    return replace(kv, precision=WINT8, fp8_block=msgspec.convert(block, tuple[Size, Size] | None))


def _integer_method(settings: Mapping[str, Any]) -> str:
    method = settings["quant_method"].lower()
    bits = settings.get("bits", settings.get("w_bit", 4))
    if bits not in ((4,) if method == "awq" else (4, 8)):
        raise InputError(f"{method.upper()} weights of {bits} bits are not supported")
    keys = ("version", "checkpoint_format", "format")[method == "gptq" :]
    layout = str(next(filter(None, map(settings.get, keys)), method)).lower()
    if layout not in (method, "gemm" if method == "awq" else "gptq_v2") or settings.get(
        "is_marlin_format"
    ):
        raise InputError(f"{method.upper()} weights in the layout {layout!r} are not supported")
    if (
        settings.get("pack_dtype", "int32") != "int32"
        or settings.get("adapter")
        or settings.get("rotation")
    ):
        raise InputError("quantization_config's pack_dtype, adapter and rotation are not supported")
    return "gptq_v2" if layout == "gptq_v2" else method


def _check_compressed_integers(
    groups: list[Mapping[str, Any]], settings: Mapping[str, Any]
) -> None:
    for group in groups:
        kind = group.get("type"), group.get("num_bits"), group.get("strategy")
        if kind[:2] not in (("int", 4), ("int", 8), ("float", 8)) or kind[2] == "block":
            raise InputError(
                f"compressed-tensors weights of type, bits and strategy {kind} are not supported"
            )
    if settings.get("transform_config"):
        raise InputError("compressed-tensors' transform_config is not supported")
    if (layout := settings.get("format", "")).startswith("marlin"):
        raise InputError(f"compressed-tensors' format {layout!r} is not supported")


def _are_plain_fp8(groups: list[Mapping[str, Any]], settings: Mapping[str, Any]) -> bool:
    kinds = {(group.get("type"), group.get("num_bits")) for group in groups}
    return kinds == {("float", 8)} and not settings.get("transform_config")


def parse_quantization(settings: Mapping[str, Any]) -> Quantization:
    if settings.get("kv_cache_scheme") and _names(settings) == ["COMPRESSED-TENSORS"]:
        if not any(settings.get(key) for key in ("config_groups", "transform_config")):
            return _parse_kv_cache_scheme(settings["kv_cache_scheme"])
    elif set(_names(settings)) <= {"MIX_QUANT", "WINT8", "WINT4"} and not settings.get(
        "is_quantized"
    ):
        known = [*_WEIGHT_KEYS, *_KV_KEYS, "is_quantized"]
        refuse_unknown("quantization key", [k for k, v in settings.items() if v], known)
        given = {key: settings.get(key) for key in _KV_KEYS}
        parsed = replace(msgspec.convert(given, Quantization), precision=_precision(settings))
        if parsed.kv_cache_quant_type:
            refuse_unknown("kv_cache_quant_type", [parsed.kv_cache_quant_type], [*KV_QUANT_TYPES])
        return parsed
    methods = ", ".join(dict.fromkeys(_names(settings))) or "an unnamed method"
    raise InputError(
        f"weights quantised with {methods} are not supported. Use a GGUF, AWQ or GPTQ release, "
        "or the unquantised model with quantization wint8 or wint4"
    )


def _precision(settings: Mapping[str, Any]) -> Precision:
    """A part that is not named has 8 bits beside one that is."""
    keys = ("dense_quant_type", "moe_quant_type", "quantization", "quant_method", "quant_algo")
    dense, experts, *general = (WEIGHT_BITS.get(str(settings.get(key)).lower()) for key in keys)
    both = next(filter(None, general), None)
    dense = dense or both or (8 if experts else 16)
    return Precision(dense, experts or both or max(8, dense))


def requested_quantization(config: EngineConfig) -> Quantization:
    if config.quantization is None or config.quantization in WEIGHT_BITS:
        return Quantization(_precision({"quantization": config.quantization}))
    try:
        return parse_quantization(msgspec.json.decode(config.quantization, type=dict))
    except msgspec.DecodeError as error:
        raise InputError(f"quantization: {error}") from None


def resolve_quantization(config: EngineConfig, of_checkpoint: Quantization) -> Quantization:
    """Each setting that the engine's options give wins over the checkpoint's config.json."""
    given = requested_quantization(config)
    option, in_json = config.kv_cache_quant_type, given.kv_cache_quant_type
    if option and in_json and option != in_json:
        raise InputError(f"kv_cache_quant_type is {option}, but quantization asks for {in_json}")
    changes = {name: value for name, value in vars(given).items() if value is not None}
    changes["precision"] = (of_checkpoint if given.precision == BF16 else given).precision
    if option:
        changes["kv_cache_quant_type"] = None if option == "none" else option
    return replace(of_checkpoint, **changes)


def refuse_kv_settings(config: EngineConfig, command: str) -> None:
    given = requested_quantization(config)
    if given != Quantization(given.precision):
        raise InputError(
            f"{command} takes no KV settings in --quantization: use wint8 or wint4, or omit it"
        )


def _names(settings: Mapping[str, Any]) -> list[str]:
    keys = ("quant_method", *_WEIGHT_KEYS, "quant_algo")
    return [str(settings[key]).upper() for key in keys if settings.get(key)]


def _parse_kv_cache_scheme(scheme: Mapping[str, Any]) -> Quantization:
    quant_type = {"float": FP8, "int": INT8}.get(scheme.get("type", "int"))
    if not quant_type or scheme.get("num_bits", 8) != 8 or scheme.get("dynamic"):
        raise InputError("kv_cache_scheme must be static, with 8 bits of type float or int")
    return Quantization(kv_cache_quant_type=quant_type, scheme_type=quant_type)
