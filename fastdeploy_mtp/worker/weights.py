"""Streams a model and its head onto the device, after checking that they fit."""

from collections.abc import Sequence

from tqdm import tqdm

from fastdeploy_mtp.backend import Backend
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.decoder import Decoder
from fastdeploy_mtp.models.layers.parts import WeightLoader
from fastdeploy_mtp.models.mtp_head import MtpHead
from fastdeploy_mtp.models.rows import Limits
from fastdeploy_mtp.models.vocabulary import EMBEDDING, LM_HEAD, Vocabulary
from fastdeploy_mtp.models.weights.checkpoint import Checkpoint
from fastdeploy_mtp.worker.model_files import ModelFiles

_QUIET_SECONDS = 5


def mebibytes(size: int) -> str:
    return f"{round(size / 2**20):,} MiB"


def load_weights(
    backend: Backend, files: ModelFiles, limits: Limits, wint8: bool, tapped_layers: Sequence[int]
) -> tuple[Decoder, MtpHead | None]:
    _check_fit(backend, files, wint8)
    config, checkpoint = files.config, files.checkpoint
    checkpoints = [checkpoint, files.head.checkpoint] if files.head else [checkpoint]
    total = sum(map(_count_weights, checkpoints))
    with tqdm(
        desc="loading",
        total=total,
        unit=" weights",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        mininterval=1,
    ) as bar:
        for each in checkpoints:
            each.on_read = bar.update
        # The largest tensors come first, while there is most room to hold one twice.
        vocabulary = Vocabulary(backend, checkpoint, config, limits, wint8)
        head = MtpHead(backend, files.head, vocabulary, limits) if files.head else None
        load = WeightLoader(backend, checkpoint, config.attention, wint8)
        tapped_layers = files.head.tapped_layers if files.head else tapped_layers
        return Decoder(load, config, vocabulary, limits, tapped_layers), head


def _count_weights(checkpoint: Checkpoint) -> int:
    return sum(tensor.size for tensor in checkpoint.tensors.values())


def _check_fit(backend: Backend, files: ModelFiles, wint8: bool) -> None:
    target, tensors = _count_weights(files.checkpoint), files.checkpoint.tensors
    if files.config.tie_word_embeddings and {EMBEDDING, LM_HEAD} <= tensors.keys():
        target -= tensors[LM_HEAD].size
    head = _count_weights(files.head.checkpoint) if files.head else 0
    needed = head + target * (1 if wint8 else backend.float_bytes)
    if needed > (available := backend.available_memory()):
        advice = "" if wint8 else f". With quantization wint8 they need {mebibytes(head + target)}"
        raise InputError(
            f"the weights of {files.name} need {mebibytes(needed)}, but {backend.description} has "
            f"{mebibytes(available)} available{advice}"
        )
