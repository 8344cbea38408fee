"""Reads a folder's tensors one at a time, and accounts for every one of them."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, TypeVar

import ml_dtypes
import numpy as np

from fastdeploy_mtp.backend.blocks import BlockQuantized, Piece
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.finite import check_finite
from fastdeploy_mtp.formats.gguf.files import is_gguf
from fastdeploy_mtp.formats.model_folder import weight_files
from fastdeploy_mtp.formats.pdparams import list_pdparams
from fastdeploy_mtp.formats.stored_tensor import FLOATS, StoredTensor, list_safetensors
from fastdeploy_mtp.quantization.groups import from_groups
from fastdeploy_mtp.quantization.kv_scales import is_scale_name
from fastdeploy_mtp.quantization.weights import dequantize_fp8

_FP8 = "F8_E4M3"
# RoPE's frequencies follow from the config, and wint8 finds its own scales for activations.
_NEEDLESS_SUFFIXES = (
    "rotary_emb.inv_freq",
    "_proj.input_scale",
    "_proj.input_zero_point",
    "_proj.activation_scale",
    "_mqa.input_scale",
)
_FINGERPRINT_ROWS = 4
_LFS_POINTER = b"version https://git-lfs"
_Kind = TypeVar("_Kind", bound="Checkpoint")


@dataclass
class Checkpoint:
    FINGERPRINTED: ClassVar[str] = ".layers."

    folder: Path
    tensors: dict[str, StoredTensor]
    scale_tensors: Mapping[str, StoredTensor] = field(default_factory=dict)
    fp8_block: tuple[int, int] | None = None
    on_read: Callable[[int], object] | None = None  # is told each tensor's size
    _read: set[str] = field(default_factory=set)

    @classmethod
    def open(cls: type[_Kind], folder: Path, skipped: Set[Path] = frozenset()) -> _Kind:
        """`folder` may also be one file."""
        return cls(folder, *_list_tensors(folder, skipped))

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def select(self: _Kind, is_kept: Callable[[str], bool]) -> _Kind:
        """Some of the tensors, of which none counts as read."""
        kept = {name: stored for name, stored in self.tensors.items() if is_kept(name)}
        return replace(self, tensors=kept, _read=set())

    def tensor(self, name: str, *shape: int, dtypes: tuple[str, ...] = FLOATS) -> np.ndarray:
        is_new = name not in self._read
        values = (stored := self._claim(name, shape, dtypes)).read()
        if is_new:
            check_finite(stored, values)
        return values

    def unchecked_weight(self, name: str, outputs: int, inputs: int) -> Callable[[], Piece]:
        """Returns what reads it. The caller must notice if it is not finite, and call check()."""
        if self.find(name).dtype not in FLOATS:
            return lambda: Piece.whole(self.weight(name, outputs, inputs))
        return self._claim(name, (outputs, inputs), FLOATS).in_place

    def check(self, name: str) -> None:
        check_finite(stored := self.find(name), stored.read())

    def scalar(self, name: str) -> float:
        """It may be infinite."""
        stored = self._claim(name, (), FLOATS)
        if np.isnan(value := float(replace(stored, whole_shape=(1,)).read()[0])):
            raise InputError(f"{stored} is NaN. The file is damaged")
        return value

    def weight(self, name: str, outputs: int, inputs: int) -> np.ndarray:
        values = self.tensor(name, outputs, inputs, dtypes=(*FLOATS, _FP8))
        if (stored := self.tensors[name]).dtype != _FP8:
            return values
        return dequantize_fp8(values, *self._fp8_scales(name), stored.rows)

    def packed(self, name: str, outputs: int, inputs: int) -> BlockQuantized:
        """The codes of a matrix that is FP8, or has a block format."""
        with (stored := self.find(name)).naming_bad_scales():
            if stored.dtype != _FP8:
                return self._claim(name, (outputs, inputs), FLOATS).packed()
            codes = self.tensor(name, outputs, inputs, dtypes=(_FP8,)).view(np.uint8)
            scales, (height, width) = self._fp8_scales(name)
            rows = np.arange(outputs) if stored.rows is None else stored.rows
            return from_groups("E4M3", codes, scales[rows // height], 0, np.arange(inputs) // width)

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> StoredTensor:
        stored = self.find(name)
        if ("F32" if stored.is_quantized else stored.dtype) not in dtypes:
            raise InputError(f"{stored} is {stored.dtype}; expected {' or '.join(dtypes)}")
        if stored.shape != shape:
            order = -1 if stored.is_column_major else 1
            raise InputError(
                f"{stored} has shape {list(stored.shape[::order])}; expected {list(shape[::order])}"
            )
        if name not in self._read:
            self._read.add(name)
            if self.on_read:
                self.on_read(stored.size)
        return stored

    def _fp8_scales(self, name: str) -> tuple[np.ndarray, tuple[int, int]]:
        """With the block that shares each. Those of a fused tensor are for all of it."""
        outputs, inputs = self.tensors[name].whole_shape
        # Both names are for the factor that restores the weight.
        key = f"{name}_scale" if f"{name}_scale" in self.tensors else f"{name}_scale_inv"
        shape = self.find(key).shape
        if self.fp8_block:
            block = self.fp8_block
            shape = -(-outputs // block[0]), -(-inputs // block[1])
        elif self.find(key).size == 1:
            block = outputs, inputs
        else:
            block, shape = (1, inputs), (outputs, 1)[: len(shape)]
        scales = self.tensor(key, *shape).astype(np.float32)
        return scales.reshape(-(-outputs // block[0]), -1), block

    def find(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise InputError(f"the weights in {self.folder} lack the tensor {name}")
        return self.tensors[name]

    def kv_scales(self) -> dict[str, np.ndarray]:
        # compressed-tensors stores zero points for FP8 too, which are all 0.
        return {
            name: stored.read().astype(np.float64)
            for name, stored in self.scale_tensors.items()
            if not stored.dtype.startswith("F8")
        }

    def check_all_read(self) -> None:
        for name in sorted(self.tensors.keys() - self._read):
            stored, weight = (
                self.tensors[name],
                self.tensors.get(name.removesuffix("bias") + "weight"),
            )
            if weight and weight.was_quantized and not stored.read().any():
                continue  # AutoGPTQ gave every projection a bias.
            raise InputError(
                f"{stored.path} holds {stored.name}, which the model in config.json does not use"
            )

    def fingerprint(self) -> str:
        """Identifies the weights by the first rows of each layer's tensors, rounded to bf16.

        Paths, sharding, layout, wider storage, KV scales and a copy of a tied LM head do not
        change it.
        """
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            if self.FINGERPRINTED in name:
                rows = self.tensors[name].read(_FINGERPRINT_ROWS)
                digest.update(name.encode() + rows.astype(ml_dtypes.bfloat16).tobytes())
        return digest.hexdigest()


def _list_tensors(
    folder: Path, skipped: Set[Path]
) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """The weights, and the KV scales."""
    if is_gguf(folder):
        from fastdeploy_mtp.formats.gguf.weights import list_gguf

        return list_gguf(folder), {}
    if not (paths := [folder] if folder.is_file() else weight_files(folder)):
        raise InputError(f"{folder} holds no weights: safetensors, .pdparams and GGUF are read")
    tensors: dict[str, StoredTensor] = {}
    scales = {}
    for path in (each for each in paths if each not in skipped):
        _refuse_lfs_pointer(path)
        for stored in (list_pdparams if path.suffix == ".pdparams" else list_safetensors)(path):
            name = stored.name
            if name in tensors:
                raise InputError(f"{name} is in both {tensors[name].path} and {path}")
            if name.endswith(".quant_weight"):
                raise InputError(
                    f"{path} holds packed weights ({name}): W4A8 checkpoints are not supported"
                )
            if is_scale_name(name):
                scales[name] = stored
            elif not name.endswith(_NEEDLESS_SUFFIXES):
                tensors[name] = stored
    return tensors, scales


def _refuse_lfs_pointer(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`"
            )
