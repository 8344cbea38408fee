"""Lists the tensors in a file from torch.save, without running its code or reading their data.

It is a zip archive, with a pickle and an uncompressed entry for each storage. EAGLE-3's authors
publish their heads only in this form.
"""

import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.stored_tensor import DTYPES, StoredTensor

_STORAGES = {"BFloat16": "BF16", "Half": "F16", "Float": "F32", "Long": "I64", "Int": "I32"}
_STORAGES |= {"Bool": "U8"}
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that follow.


class _View(NamedTuple):
    dtype: str
    key: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StateDict(dict[str, _View]):
    """Unlike a dict, it takes the attributes that torch pickles with it."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, *layout: _View._make([*storage, *layout[:3]])
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        if (module, name) == ("collections", "OrderedDict"):
            return _StateDict
        raise ValueError(f"it names {module}.{name}, and pickled code is never run")

    def persistent_load(self, reference: Any) -> Any:
        _, dtype, key, *_ = reference
        return dtype, key


def list_torch_file(path: Path) -> list[StoredTensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            views = _Unpickler(archive.open(f"{root}/data.pkl")).load()
            return [
                _place(name, view, archive.getinfo(f"{root}/data/{view.key}"), path)
                for name, view in views.items()
            ]
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} cannot be read as PyTorch's weights: {error}") from None


def _place(name: str, view: _View, entry: zipfile.ZipInfo, path: Path) -> StoredTensor:
    itemsize = DTYPES[view.dtype].itemsize
    is_dense = all(
        size == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )
    fits = view.first >= 0 and (view.first + math.prod(view.shape)) * itemsize <= entry.file_size
    if entry.compress_type != zipfile.ZIP_STORED or not (is_dense and fits):
        raise ValueError(f"{name} is not stored whole and in order")
    with path.open("rb") as file:
        file.seek(entry.header_offset)
        start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
    return StoredTensor(name, path, start + view.first * itemsize, view.dtype, tuple(view.shape))
