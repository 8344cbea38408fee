"""AWQ, GPTQ, compressed-tensors and MXFP4 keep a matrix in several tensors. Here each is one."""

import functools
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fastdeploy_mtp.backend.block_codes import dequantize
from fastdeploy_mtp.backend.blocks import BLOCK_TYPES, BlockQuantized
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.stored_tensor import BlockFormat, StoredTensor
from fastdeploy_mtp.quantization.groups import from_groups, transpose_nibbles, unpack_words
from fastdeploy_mtp.quantization.settings import Quantization

_FLOATS, _WORDS = ("BF16", "F16", "F32"), ("I32",)
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where in a word each of eight outputs is


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedTensor(StoredTensor):
    """`dtype` names a block type."""

    codes: StoredTensor
    scales: StoredTensor

    @property
    def is_quantized(self) -> bool:
        return True

    @property
    def block_format(self) -> BlockFormat:
        return BlockFormat(self.dtype)

    def read(self, most_rows: int | None = None) -> np.ndarray:
        with self.naming_bad_scales():
            return dequantize(self._blocks(self._rows()[:most_rows]))

    def packed(self) -> BlockQuantized:
        return self._blocks(self._rows())

    def _rows(self) -> np.ndarray:
        return np.arange(self.whole_shape[0]) if self.rows is None else self.rows

    def _blocks(self, rows: np.ndarray) -> BlockQuantized:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class _Mxfp4Tensor(PackedTensor):
    def _blocks(self, rows: np.ndarray) -> BlockQuantized:
        blocks = np.concatenate([self.scales.read()[rows, :, None], self.codes.read()[rows]], 2)
        return BlockQuantized.of(
            BLOCK_TYPES[self.dtype], blocks.reshape(len(rows), -1), self.shape[1]
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _IntegerTensor(PackedTensor):
    """A weight is its group's scale times its code less the group's zero point."""

    method: str
    zeros: StoredTensor | None
    groups: StoredTensor | None  # of each input, where those are not runs of equal length

    @functools.cached_property
    def block_format(self) -> BlockFormat:
        groups = self._group_of_input()
        sizes = np.bincount(groups)
        is_plain = (np.diff(groups) >= 0).all() and not (sizes[:-1] % 32).any()
        order = b"" if is_plain else hashlib.sha256(groups.astype(np.int32).tobytes()).digest()
        return BlockFormat(f"{self.dtype} in groups of {sizes.tolist()}", order)

    def _group_of_input(self) -> np.ndarray:
        inputs, count = self.shape[1], max(1, self.scales.size // self.whole_shape[0])
        groups = self.groups.read() if self.groups else np.arange(inputs) // (inputs // count)
        if groups.min() < 0 or groups.max() >= count:
            raise InputError(f"{self.groups} names a group outside the {count} that have scales")
        return groups

    def _blocks(self, rows: np.ndarray) -> BlockQuantized:
        bits = BLOCK_TYPES[self.dtype].bits
        codes, scales = self.codes.read(), self.scales.read()
        zeros = self.zeros.read() if self.zeros else np.array(1 << bits - 1)
        if self.method == "awq":
            stored = rows // 8 * 8 + _AWQ_PLACES[rows % 8]
            codes, scales = transpose_nibbles(codes, stored), scales.T[rows]
            zeros = unpack_words(zeros, bits).T[stored]
        elif self.method.startswith("gptq"):
            codes, scales = np.ascontiguousarray(codes.take(rows, 1).T), scales.T[rows]
            # The first version stores a zero point less one.
            zeros = unpack_words(zeros, bits).T[rows] + (self.method == "gptq") & (1 << bits) - 1
        else:
            if self.codes.dtype == "I8":
                codes = codes.view(np.uint8)[rows] ^ 128
                zeros = self._by_row(zeros.view(np.uint8) ^ 128, rows) if self.zeros else zeros
            else:
                codes, zeros = (
                    codes[rows],
                    unpack_words(zeros.T, bits).T[rows] if self.zeros else zeros,
                )
            scales = self._by_row(scales, rows)
        return from_groups(self.dtype, codes.view(np.uint8), scales, zeros, self._group_of_input())

    def _by_row(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """One number may serve the whole matrix."""
        return values[rows] if values.size > 1 else np.full((len(rows), 1), values.ravel()[0])


class _Module:
    """Takes one module's tensors out of a checkpoint's, and checks that they suit each other."""

    def __init__(self, tensors: dict[str, StoredTensor], name: str, codes: StoredTensor) -> None:
        self._tensors, self._name, self.codes = tensors, name, codes

    def take(self, word: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> StoredTensor:
        """With no shapes, it may have any."""
        if not (tensor := self._tensors.pop(f"{self._name}.{word}", None)):
            raise InputError(f"{self.codes} has no {word} beside it")
        if tensor.dtype not in dtypes:
            raise InputError(f"{tensor} is {tensor.dtype}; expected {' or '.join(dtypes)}")
        if (shapes and tensor.shape not in shapes) or not tensor.size:
            wanted = " or ".join(dict.fromkeys(str(list(each)) for each in shapes))
            raise InputError(
                f"{tensor} has shape {list(tensor.shape)}; expected {wanted or 'more'}"
            )
        return tensor

    def optional(
        self, word: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]
    ) -> StoredTensor | None:
        return self.take(word, dtypes, *shapes) if f"{self._name}.{word}" in self._tensors else None

    def sizes(self, word: str, ndim: int = 2) -> tuple[int, ...]:
        """The shape of a tensor that others must suit."""
        if not (tensor := self._tensors.get(f"{self._name}.{word}")):
            raise InputError(f"{self.codes} has no {word} beside it")
        if len(tensor.shape) != ndim or not tensor.size:
            raise InputError(
                f"{tensor} has shape {list(tensor.shape)}; expected {ndim} sizes above 0"
            )
        return tensor.shape


def join_integers(
    tensors: Mapping[str, StoredTensor], settings: Quantization
) -> dict[str, StoredTensor]:
    """Bits and groups follow from each module's shapes, so modules may differ, or stay floats."""
    joined, method = dict(tensors), settings.integer_method
    for name, codes in tensors.items():
        module, _, word = name.rpartition(".")
        is_int8 = word == "weight" and codes.dtype == "I8" and method == "compressed-tensors"
        if word not in ("qweight", "weight_packed") and not is_int8:
            continue
        if not method or (word == "qweight") == (method == "compressed-tensors"):
            raise InputError(
                f"{codes} is packed, but quantization_config does not say by what method"
            )
        parts = _Module(joined, module, codes)
        whole = (
            _join_qweight(parts, method) if word == "qweight" else _join_compressed(parts, settings)
        )
        joined[f"{module}.weight"] = whole
    return joined


def _join_qweight(module: _Module, method: str) -> StoredTensor:
    (count, outputs), (height, _) = module.sizes("scales"), module.sizes("qweight")
    bits = 8 if module.sizes("qzeros")[1] == math.ceil(outputs / 4) > 1 and method != "awq" else 4
    per_word = 32 // bits
    if method == "awq":
        inputs, codes = height, module.take("qweight", _WORDS, (height, math.ceil(outputs / 8)))
    else:
        inputs, codes = height * per_word, module.take("qweight", _WORDS, (height, outputs))
    zeros = module.take("qzeros", _WORDS, (count, math.ceil(outputs / per_word)))
    groups = module.optional("g_idx", ("I32", "I64"), (inputs,))
    scales = module.take("scales", _FLOATS)
    return _integer_tensor(method, bits, (outputs, inputs), codes, scales, zeros, groups)


def _join_compressed(module: _Module, settings: Quantization) -> StoredTensor:
    if module.codes.dtype == "I8":
        bits, (outputs, inputs) = 8, module.sizes("weight")
        codes = module.take("weight", ("I8",))
    else:
        outputs, inputs = module.take("weight_shape", ("I32", "I64"), (2,)).read().tolist()
        if min(outputs, inputs) < 1:
            raise InputError(f"{module.codes} is said to have the shape {[outputs, inputs]}")
        shapes = [(outputs, -(-inputs // per_word)) for per_word in (8, 4)]
        codes = module.take("weight_packed", _WORDS, *shapes)
        bits = 4 if codes.shape == shapes[0] else 8
    sizes = settings.group_sizes or ()
    scale_shapes: list[tuple[int, ...]] = [(outputs, -(-inputs // (n or inputs))) for n in sizes]
    scales = module.take("weight_scale", _FLOATS, *scale_shapes, *[(1,), ()] * (None in sizes))
    if codes.dtype == "I8":
        zeros = module.optional("weight_zero_point", ("I8",), scales.shape)
    else:
        packed_shape = -(-outputs * bits // 32), max(1, scales.size // outputs)
        zeros = module.optional("weight_zero_point", _WORDS, packed_shape)
    groups = module.optional("weight_g_idx", ("I32", "I64"), (inputs,))
    return _integer_tensor(
        "compressed-tensors", bits, (outputs, inputs), codes, scales, zeros, groups
    )


def _integer_tensor(
    method: str,
    bits: int,
    shape: tuple[int, int],
    codes: StoredTensor,
    scales: StoredTensor,
    zeros: StoredTensor | None,
    groups: StoredTensor | None,
) -> StoredTensor:
    if not groups and shape[1] % (count := max(1, scales.size // shape[0])):
        raise InputError(f"{scales} has {count} groups, which do not divide {shape[1]} inputs")
    place = codes.name, codes.path, codes.offset, f"UINT{bits}", shape
    return _IntegerTensor(
        *place, codes=codes, scales=scales, method=method, zeros=zeros, groups=groups
    )


def join_mxfp4(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    joined = dict(tensors)
    for name, stored in tensors.items():
        if name.endswith("_proj.blocks"):
            module = _Module(joined, name.removesuffix(".blocks"), stored)
            outputs, count = module.sizes("scales")
            codes, scales = (
                module.take("blocks", ("U8",), (outputs, count, 16)),
                module.take("scales", ("U8",)),
            )
            place = codes.name, codes.path, codes.offset, "MXFP4_PAIRS", (outputs, 32 * count)
            joined[f"{name.removesuffix('blocks')}weight"] = _Mxfp4Tensor(
                *place, codes=codes, scales=scales
            )
    return joined
