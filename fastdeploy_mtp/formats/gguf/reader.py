"""Reads the header of one GGUF file, quickly and without trusting its counts."""

import functools
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, ReaderField

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.gguf.tensor import GgufTensor

# Far above those of any model.
_MOST_ENTRIES, _MOST_STRINGS, _LONGEST_STRING = 1 << 16, 1 << 22, 1 << 26
_LENGTH = struct.Struct("<Q")
_CUT_SHORT = "its header runs past its end, so it is cut short or damaged"


@dataclass(frozen=True)
class Strings:
    """An array that is decoded only on demand, since a worker seldom needs the vocabulary."""

    data: np.ndarray
    count: int

    def decode(self) -> list[str]:
        data, length_at, end, found = self.data.tobytes(), _LENGTH.unpack_from, 0, []
        for _ in range(self.count):
            start = end + 8
            end = start + length_at(data, end)[0]
            found.append(data[start:end].decode("utf-8", "replace"))
        return found


def read_header(path: Path) -> tuple[dict[str, Any], list[GgufTensor]]:
    """The metadata, in which arrays are NumPy's or `Strings`, and the tensors."""
    try:
        with path.open("rb") as file:
            _check_start(file.read(24))
        reader = _Reader(path)
        return {name: _value(field) for name, field in reader.fields.items()}, reader.listed
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        reason = "a name in its header is not UTF-8"
    except KeyError:
        reason = "its header has a key twice"
    except ValueError as error:
        reason = str(error)
    raise InputError(f"cannot read the GGUF file {path}: {reason}")


def _check_start(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is only a Git LFS pointer. Fetch the file with `git lfs pull`")
    if not b"GGUF".startswith(start[:4]):
        raise ValueError("it does not begin as one")
    if len(start) < 24:
        raise ValueError(_CUT_SHORT)
    version, *counts = struct.unpack("<IQQ", start[4:])
    if version not in (2, 3):
        raise ValueError(f"its version is {version}; only little-endian 2 and 3 are read")
    if max(counts) > _MOST_ENTRIES:
        raise ValueError(f"it is damaged: its header claims {max(counts):,} entries")


def _value(field: ReaderField) -> Any:
    data = field.parts[-1]
    if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
        return Strings(data, int(field.parts[-2][0]))
    if field.types[0] == GGUFValueType.ARRAY:
        return data
    if field.types[0] == GGUFValueType.STRING:
        return data.tobytes().decode("utf-8", "replace")
    # Its shortest decimal form is the number that config.json had.
    return float(str(data[0])) if data.dtype == np.float32 else data.item()


class _Reader(gguf.GGUFReader):
    """The library makes two arrays of each string, which takes seconds for a vocabulary."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.listed: list[GgufTensor] = []
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > self.data.size:
            raise ValueError(_CUT_SHORT)
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_str(self, offset: int) -> Any:
        length, text = super()._get_str(offset)
        if text.size > _LONGEST_STRING:
            raise ValueError(f"it is damaged: its header claims a text of {text.size:,} bytes")
        return length, text

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if _value_type(raw_type) != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, start = _value_type(self._get(orig_offs, np.uint32)[0]), orig_offs + 12
        count = self._get(orig_offs + 4, np.uint64)
        if kind == GGUFValueType.STRING:
            data = self._get(start, np.uint8, self._end_of_strings(start, int(count[0])) - start)
        elif kind == GGUFValueType.ARRAY:
            raise ValueError("its header has an array of arrays")
        else:
            data = self._get(start, self.gguf_scalar_to_np[kind], count[0])
        return 12 + data.nbytes, [count, data], [1], [GGUFValueType.ARRAY, kind]

    def _end_of_strings(self, offset: int, count: int) -> int:
        if count > _MOST_STRINGS:
            raise ValueError(f"it is damaged: its header claims a list of {count:,} texts")
        data, length_at = self.data.data, _LENGTH.unpack_from
        try:
            for _ in range(count):
                offset += 8 + length_at(data, offset)[0]
        except (struct.error, OverflowError):
            raise ValueError(_CUT_SHORT) from None
        return offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.listed = [self._tensor(int(start_offs), field) for field in fields]
        end = 0
        for tensor in sorted(self.listed, key=lambda each: each.offset):
            if tensor.offset < end or tensor.offset % int(self.alignment):
                raise ValueError(f"it is damaged: {tensor.name} is out of place")
            end = tensor.offset + tensor.stored_bytes
        if end > self.data.size:
            raise ValueError(f"it is cut short: it has {self.data.size:,} bytes of {end:,}")

    def _tensor(self, start: int, field: ReaderField) -> GgufTensor:
        *_, dims, [type_id], [offset] = field.parts
        if not (name := field.name).isprintable() or len(name) > 128:
            raise ValueError(f"it is damaged: a tensor is named {name[:64]!r}")
        if not _is_decodable(int(type_id)):
            raise ValueError(f"{name} has ggml type {type_id}, which is not supported")
        if not 0 < len(dims) <= 4 or not dims.all():
            raise ValueError(f"it is damaged: {name} has {len(dims)} dimensions, or an empty one")
        kind, shape = GGMLQuantizationType(type_id), tuple(dims.tolist()[::-1])
        if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"{name} is {kind.name}, which cannot have {shape[-1]} inputs")
        return GgufTensor(name, self._path, start + int(offset), kind.name, shape)


def _value_type(number: int) -> GGUFValueType:
    if number > max(GGUFValueType):
        raise ValueError(f"it is damaged: its header has a value of unknown type {number}")
    return GGUFValueType(number)


@functools.cache
def _is_decodable(type_id: int) -> bool:
    try:
        kind = GGMLQuantizationType(type_id)
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return False
    return True
