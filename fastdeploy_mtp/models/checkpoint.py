"""Reads tensors from a folder of safetensors, and accounts for every one of them."""

import hashlib
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.models.files import WEIGHT_INDEX, read_json
from fastdeploy_mtp.quantization.kv_scales import is_scale_name

_FLOATS = ("BF16", "F16", "F32")
_PACKED_SUFFIXES = (".qweight", ".weight_packed", ".quant_weight")
_FINGERPRINT_ROWS = 4


class Checkpoint:
    _FINGERPRINTED = ".layers."

    def __init__(self, folder: Path) -> None:
        """`folder` may also be one safetensors file."""
        self.folder = folder
        self._scale_files: dict[str, Path] = {}
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _open(path) as file:
                names = file.keys()
            for name in names:
                if is_scale_name(name):
                    self._scale_files[name] = path
                    continue
                if name in self._files:
                    raise InputError(f"{name} is in both {self._files[name]} and {path}")
                if name.endswith(_PACKED_SUFFIXES):
                    raise InputError(
                        f"{path} holds packed weights ({name}): AWQ, GPTQ and W4A8 checkpoints "
                        "are not supported"
                    )
                # Older checkpoints store RoPE frequencies, which follow from the config.
                if not name.endswith("rotary_emb.inv_freq"):
                    self._files[name] = path
        self._unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int, dtypes: tuple[str, ...] = _FLOATS) -> np.ndarray:
        if name not in self._files:
            raise InputError(f"the safetensors in {self.folder} lack the tensor {name}")
        path = self._files[name]
        with _open(path) as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in dtypes:
                raise InputError(
                    f"{name} in {path} is {stored.get_dtype()}; expected {' or '.join(dtypes)}"
                )
            if tuple(stored.get_shape()) != shape:
                raise InputError(
                    f"{name} in {path} has shape {stored.get_shape()}; expected {list(shape)}"
                )
            self._unread.discard(name)
            return file.get_tensor(name)

    def weight(self, name: str, outputs: int, inputs: int) -> np.ndarray:
        return self.tensor(name, outputs, inputs)

    def kv_scales(self) -> dict[str, np.ndarray]:
        scales = {}
        for name, path in self._scale_files.items():
            with _open(path) as file:
                dtype = file.get_slice(name).get_dtype()
                # compressed-tensors stores zero points for FP8 too, which are all 0.
                if not dtype.startswith("F8"):
                    scales[name] = file.get_tensor(name).astype(np.float64)
        return scales

    def check_all_read(self) -> None:
        if self._unread:
            name = min(self._unread)
            raise InputError(
                f"{self._files[name]} holds {name}, which the model in config.json does not use"
            )

    def fingerprint(self) -> str:
        """Identifies the weights by the first rows of each layer's tensors, rounded to bf16.

        Paths, sharding, wider storage, KV scales and a copy of a tied LM head do not change it.
        """
        digest = hashlib.sha256()
        for name, path in sorted(self._files.items()):
            if self._FINGERPRINTED not in name:
                continue
            with _open(path) as file:
                stored = file.get_slice(name)
                rows = stored[: min(_FINGERPRINT_ROWS, stored.get_shape()[0])]
            digest.update(name.encode() + rows.astype(ml_dtypes.bfloat16).tobytes())
        return digest.hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    shards = read_json(folder / WEIGHT_INDEX, required=False).get("weight_map", {}).values()
    files = [folder / name for name in set(shards)] or list(folder.glob("*.safetensors"))
    if not files:
        raise InputError(f"{folder} holds no safetensors files, the only format that is read")
    return sorted(files)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing, cut short or not safetensors: {error}") from None
