"""Refuses a model that could not be served, before its weights are downloaded."""

import functools
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.host import mebibytes
from fastdeploy_mtp.loader.device_memory import memory_of_workers
from fastdeploy_mtp.loader.gguf_hub import Download
from fastdeploy_mtp.loader.remote_weights import RemoteTensor, RemoteWeights
from fastdeploy_mtp.loader.weight_bytes import bytes_per_value, quantization_advice
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.quantization.settings import Precision, Quantization, resolve_quantization

# Asking the back end takes seconds, in which much of a smaller model would have arrived.
_WORTH_ASKING_BYTES = 1 << 30
_GGUF_FLOAT_BYTES = {"BF16": 2, "F16": 2, "FP16": 2, "F32": 4, "FP32": 4}
# The text model's tensors, and so not those of an image encoder or an MTP layer beside it.
_DECODER = re.compile(
    r"(?:model|ernie|model\.language_model|language_model\.model)\."
    r"(?:layers\.(?P<layer>[0-9]{1,9})\.|embed_tokens\.weight$)"
)


def check_before_download(config: EngineConfig, snapshot: Path) -> None:
    """`snapshot` is the model's folder in the cache, which holds only its settings so far."""
    model = read_model_config(snapshot)
    weights = RemoteWeights(config.model, snapshot)
    if _is_worth_asking(config, weights.stored_bytes):
        _check_memory(config, model, weights)
    _check_disk(config.model, snapshot, weights.stored_bytes)


def check_gguf_download(config: EngineConfig, download: Download) -> None:
    """Codes stay as large as they are in the file. Floats take the precision that is asked for."""

    def bytes_needed(precision: Precision) -> int:
        if not (stored := _GGUF_FLOAT_BYTES.get(download.tag or "")):
            return download.stored_bytes
        least = min(bytes_per_value(n, "", precision, in_layer=True) for n in ("", ".experts."))
        return round(download.stored_bytes / stored * least)

    if _is_worth_asking(config, download.stored_bytes):
        precision = resolve_quantization(config, Quantization()).precision
        _check_fit(config, bytes_needed, precision, memory_of_workers(config))
    _check_free_disk(config.model, download.cache, download.missing_bytes)


def _is_worth_asking(config: EngineConfig, stored_bytes: int) -> bool:
    # Ray chooses the workers' machines only when they start.
    return stored_bytes > _WORTH_ASKING_BYTES and config.distributed_executor_backend != "ray"


def _check_memory(config: EngineConfig, model: ModelConfig, weights: RemoteWeights) -> None:
    precision = resolve_quantization(config, model.quantization).precision
    if weights.stored_bytes <= (available := memory_of_workers(config)):
        return
    bytes_needed = functools.partial(_least_bytes, weights.tensors(), model)
    _check_fit(config, bytes_needed, precision, available)


def _check_fit(
    config: EngineConfig,
    bytes_needed: Callable[[Precision], int],
    precision: Precision,
    available: int,
) -> None:
    if (needed := bytes_needed(precision)) > available:
        where = f" to {config.num_workers} workers" * (config.num_workers > 1)
        raise InputError(
            f"the weights of {config.model} need {mebibytes(needed)} of memory, but "
            f"{mebibytes(available)} is available{where}, so they were not downloaded"
            + quantization_advice(bytes_needed, precision)
        )


def _least_bytes(tensors: Sequence[RemoteTensor], model: ModelConfig, precision: Precision) -> int:
    """Counts only what is sure to be loaded. Each worker checks its own part again."""
    total = 0.0
    for name, dtype, size in tensors:
        found = _DECODER.match(name)
        if layer := found and found["layer"]:
            is_loaded = int(layer) < model.num_hidden_layers
        else:
            is_own_lm_head = name.endswith("lm_head.weight") and not model.tie_word_embeddings
            is_loaded = bool(found) or is_own_lm_head
        if is_loaded:
            total += size * bytes_per_value(name, dtype, precision, in_layer=bool(layer))
    return round(total)


def _check_disk(name: str, snapshot: Path, stored_bytes: int) -> None:
    # All revisions share the blobs, and a download that was cut short goes on from its own.
    blobs = (snapshot.parents[1] / "blobs").glob("*")
    needed = stored_bytes - sum(each.stat().st_size for each in blobs if each.exists())
    _check_free_disk(name, snapshot.parents[2], needed)


def _check_free_disk(name: str, cache: Path, needed: int) -> None:
    disk = shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists()))
    if disk.total and needed > disk.free:  # Some network file systems report no size.
        raise InputError(
            f"downloading {name} needs {mebibytes(needed)} of disk, but {cache} has "
            f"{mebibytes(disk.free)} free. Free some, or set FD_MODEL_CACHE to a folder on another "
            "disk"
        )
