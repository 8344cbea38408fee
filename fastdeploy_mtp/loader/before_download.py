"""Refuses a model that could not be served, before its weights are downloaded."""

import functools
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.host import mebibytes
from fastdeploy_mtp.loader.device_memory import memory_of_workers
from fastdeploy_mtp.loader.remote_weights import RemoteTensor, RemoteWeights
from fastdeploy_mtp.loader.weight_bytes import bytes_per_value, quantization_advice
from fastdeploy_mtp.models.config import ModelConfig
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.quantization.settings import Precision, resolve_quantization

# Asking the back end takes seconds, in which much of a smaller model would have arrived.
_WORTH_ASKING_BYTES = 1 << 30
# The text model's tensors, and so not those of an image encoder or an MTP layer beside it.
_DECODER = re.compile(
    r"(?:model|ernie|model\.language_model|language_model\.model)\."
    r"(?:layers\.(?P<layer>[0-9]{1,9})\.|embed_tokens\.weight$)"
)


def check_before_download(config: EngineConfig, snapshot: Path) -> None:
    """`snapshot` is the model's folder in the cache, which holds only its settings so far."""
    model = read_model_config(snapshot)
    weights = RemoteWeights(config.model, snapshot)
    # Ray chooses the workers' machines only when they start.
    if weights.stored_bytes > _WORTH_ASKING_BYTES and config.distributed_executor_backend != "ray":
        _check_memory(config, model, weights)
    _check_disk(config.model, snapshot, weights.stored_bytes)


def _check_memory(config: EngineConfig, model: ModelConfig, weights: RemoteWeights) -> None:
    precision = resolve_quantization(config, model.quantization).precision
    if weights.stored_bytes <= (available := memory_of_workers(config)):
        return
    bytes_needed = functools.partial(_least_bytes, weights.tensors(), model)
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
    disk = shutil.disk_usage(snapshot)
    if disk.total and needed > disk.free:  # Some network file systems report no size.
        raise InputError(
            f"downloading {name} needs {mebibytes(needed)} of disk, but {snapshot.parents[2]} has "
            f"{mebibytes(disk.free)} free. Free some, or set FD_MODEL_CACHE to a folder on another "
            "disk"
        )
