"""Chooses the KV scales for a model and its head. Nothing ever falls back to a default."""

import itertools
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fastdeploy_mtp.backend import KvScales
from fastdeploy_mtp.config import INT8, EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.loader.hub import hub_name
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.loader.scale_sources import (
    ScaleSource,
    bundled_scales,
    read_scales,
    scales_of_model,
)
from fastdeploy_mtp.models.config import MtpSpec
from fastdeploy_mtp.models.layers.decoder_layer import LayerSpec
from fastdeploy_mtp.models.layers.names import layer_prefix
from fastdeploy_mtp.quantization.kv_scales import reorder_keys
from fastdeploy_mtp.quantization.settings import Quantization


@dataclass
class CacheScales:
    """Without a `quant_type`, every cache is 16-bit."""

    quant_type: str | None = None
    source: str = ""
    by_layer: dict[str, KvScales] = field(default_factory=dict)  # by the layer's prefix
    warnings: list[str] = field(default_factory=list)


def find_scales(config: EngineConfig, wanted: Quantization, files: ModelFiles) -> CacheScales:
    quant_type = wanted.kv_cache_quant_type
    if not quant_type and not config.kv_cache_scales:
        return CacheScales()
    try:
        source = _choose(config.kv_cache_scales, quant_type, files)
        quant_type = quant_type or source.stored.quant_type
        if quant_type:
            return _read(source, quant_type, wanted, files, config.max_model_len)
    except InputError as error:
        raise InputError(
            f"{error}. Make scales with `{_calibrate_command(config, quant_type or INT8)}`, and "
            "pass --kv-cache-scales scales.json"
        ) from None
    raise InputError(f"{source.stored.source} suits either type, so set kv_cache_quant_type")


def _calibrate_command(config: EngineConfig, quant_type: str) -> str:
    words = [
        "--model",
        hub_name(Path(config.model)) or config.model,
        "--kv-cache-quant-type",
        quant_type,
    ]
    if base := config.base_model:
        words += ["--base-model", hub_name(Path(base)) or base]
    if head := config.speculative_config.model:
        words += ["--speculative-config", msgspec.json.encode({"model": head}).decode()]
    if config.max_model_len:
        words += ["--max-model-len", str(config.max_model_len)]
    return f"fastdeploy-mtp calibrate {shlex.join(words)} --output scales.json"


def _choose(named: str | None, quant_type: str | None, files: ModelFiles) -> ScaleSource:
    """The named scales, or else the model's own, or else the bundled ones."""
    if named:
        sources = iter(read_scales(Path(named).expanduser()))
    else:
        assert quant_type
        bundled = (
            each
            for each in bundled_scales(quant_type)
            if each.calibration and each.calibration.base_fingerprint == files.fingerprint
        )
        own = scales_of_model(files.folder, files.checkpoint, files.config.quantization)
        sources = itertools.chain(own, bundled)
    problem = f"{named} holds no KV scales" if named else "no KV scales were found for this model"
    for source in sources:
        stored = source.stored
        if quant_type is None or stored.quant_type in (None, quant_type):
            return source
        problem = f"the scales in {stored.source} are for {stored.quant_type}, not {quant_type}"
    raise InputError(problem)


def _read(
    source: ScaleSource,
    quant_type: str,
    declared: Quantization,
    files: ModelFiles,
    max_model_len: int | None,
) -> CacheScales:
    stored, calibration = source
    model, scales = files.config, CacheScales(quant_type, stored.source)
    if calibration and calibration.base_fingerprint != files.fingerprint:
        raise InputError(f"{stored.source} was made for other weights ({calibration.base_model})")
    if calibration and calibration.max_model_len < (max_model_len or model.max_position_embeddings):
        scales.warnings.append(
            f"{stored.source} covers only {calibration.max_model_len:,} positions. "
            "Longer contexts may be clipped."
        )

    def read(source: ScaleSource, prefix: str, layer: LayerSpec) -> None:
        if cache := layer.mixer.kv_cache:
            found = source.stored.layer(prefix, quant_type, cache.shape(block_size=1).slot)
            scales.by_layer[prefix] = reorder_keys(found, cache.key_order)

    layers = {layer_prefix(index): layer for index, layer in enumerate(model.layers)}
    first, cache = next((p, c) for p, each in layers.items() if (c := each.mixer.kv_cache))
    stored.check_declared(declared, first, cache.head_dim)
    after_last = layer_prefix(len(layers))
    if not (model.mtp and model.mtp.layer_name == after_last):
        stored.check_no_layer(after_last)
    for prefix, layer in layers.items():
        read(source, prefix, layer)
    if files.head and isinstance(spec := files.head.spec, MtpSpec):  # An assistant has no cache.
        of_head = _source_for_head(spec, source, quant_type, files)
        if of_head is not source:
            scales.source += f", and for the head {of_head.stored.source}"
        try:
            read(of_head, spec.layer_name, spec.layer)
        except InputError as error:
            raise InputError(
                f"{error}. That is for the MTP head, which --speculative-config "
                """'{"method": "suffix"}' does without"""
            ) from None
    return scales


def _source_for_head(
    spec: MtpSpec, source: ScaleSource, quant_type: str, files: ModelFiles
) -> ScaleSource:
    assert files.head
    checkpoint = files.head.checkpoint
    if not source.calibration and not files.head.trained:
        if checkpoint.folder != files.folder:
            beside = scales_of_model(checkpoint.folder, checkpoint, files.config.quantization)
            return next((s for s in beside if s.stored.quant_type in (None, quant_type)), source)
        return source
    made_with = source.calibration.head_fingerprint if source.calibration else None
    suits = made_with in (None, fingerprint := checkpoint.fingerprint())
    if suits and source.stored.has_layer(spec.layer_name):
        return source
    # Scales made with another head, or none, still serve beside a bundled head.
    for each in bundled_scales(quant_type):
        if each.calibration and each.calibration.head_fingerprint == fingerprint:
            return each
    if suits:
        return source
    raise InputError(f"{source.stored.source} was made with another MTP head")
