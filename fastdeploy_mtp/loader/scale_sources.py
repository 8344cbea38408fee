"""Reads KV scales from our own files, FastDeploy's and checkpoints."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.checkpoint import Checkpoint
from fastdeploy_mtp.formats.kv_scales_file import SCALES_FORMAT, Calibration
from fastdeploy_mtp.formats.model_folder import FASTDEPLOY_SCALES, weight_files
from fastdeploy_mtp.formats.text_files import read_json
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.quantization.kv_scales import StoredScales
from fastdeploy_mtp.quantization.settings import Quantization

BUNDLED_SCALES = Path(__file__).parent.parent / "scales"


class ScaleSource(NamedTuple):
    stored: StoredScales
    calibration: Calibration | None = None  # only our own files say what they were made for


def read_scales(path: Path) -> list[ScaleSource]:
    """The scales in a JSON file, a safetensors file or a model's folder."""
    if path.is_dir():
        checkpoint = Checkpoint.open(path) if weight_files(path) else None
        has_config = checkpoint and (path / "config.json").exists()
        declared = read_model_config(path).quantization if has_config else Quantization()
        return list(scales_of_model(path, checkpoint, declared))
    if path.suffix == ".safetensors" and not _is_json(path):
        return list(_tensor_scales(path, Checkpoint.open(path), None))
    return [_json_scales(path)]


def scales_of_model(
    folder: Path, checkpoint: Checkpoint | None, declared: Quantization
) -> Iterator[ScaleSource]:
    if (folder / FASTDEPLOY_SCALES).exists():
        yield _json_scales(folder / FASTDEPLOY_SCALES)
    if checkpoint:
        yield from _tensor_scales(folder, checkpoint, declared.scheme_type)


def bundled_scales(quant_type: str) -> Iterator[ScaleSource]:
    for path in sorted(BUNDLED_SCALES.glob(f"*.{quant_type}.json")):
        yield _own_scales(f"the bundled {path.name}", SCALES_FORMAT.read(path))


def _is_json(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return b"\0" not in file.read(8)  # safetensors begins with a 64-bit length
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _json_scales(path: Path) -> ScaleSource:
    settings = read_json(path)
    if "format" not in settings:
        if not any(key.endswith("_scale") and "self_attn" in key for key in settings):
            raise InputError(f'{path} holds no KV scales in a known form, and has no "format"')
        return ScaleSource(StoredScales(str(path), settings))
    return _own_scales(str(path), SCALES_FORMAT.convert(settings, path))


def _own_scales(source: str, calibration: Calibration) -> ScaleSource:
    stored = StoredScales(source, calibration.scales, steps_for=calibration.kv_cache_quant_type)
    return ScaleSource(stored, calibration)


def _tensor_scales(
    path: Path, checkpoint: Checkpoint, steps_for: str | None
) -> Iterator[ScaleSource]:
    if tensors := checkpoint.kv_scales():
        yield ScaleSource(StoredScales(str(path), tensors, are_tensors=True, steps_for=steps_for))
