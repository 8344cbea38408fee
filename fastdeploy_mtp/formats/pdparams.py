"""Lists the arrays in a file from paddle.save, without running its code or reading their data.

It is a pickle. Each run of bytes is replaced by its place in the file, and the rest is unpickled
with stand-ins for NumPy's classes and no other name.
"""

import io
import math
import mmap
import pickle
import pickletools
from pathlib import Path
from typing import Any

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.stored_tensor import DTYPES, StoredTensor

_OPCODES = {ord(each.code): each for each in pickletools.opcodes}
_LENGTH_BYTES = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8}
_NAME_TABLE = "StructuredToParameterName@@"


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.name = f"{code[0].upper()}{8 * int(code[1:])}"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] == ">":
            raise ValueError("it is big-endian")


class _Array:
    def __init__(self, *_: object) -> None:
        """The contents come with the state."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, self.dtype, self.is_column_major, (self.offset, self.size) = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Dtype if name == "dtype" else _Array
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: {}
        if (module, name) == ("_codecs", "encode"):
            raise ValueError("it has pickle protocol 2. Save it again with protocol=4")
        raise ValueError(f"it names {module}.{name}, and pickled code is never run")


def list_pdparams(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            arrays = _Unpickler(io.BytesIO(_without_data(data))).load()
        return [_place(name, each, path) for name, each in arrays.items() if name != _NAME_TABLE]
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} cannot be read as Paddle's weights: {error}") from None


def _without_data(data: Any) -> bytes:
    kept = bytearray()
    while True:
        start = data.tell()
        if not (opcode := _OPCODES.get(data.read_byte())):
            raise ValueError("it is not a pickle")
        if opcode.name in _LENGTH_BYTES:
            size = int.from_bytes(data.read(_LENGTH_BYTES[opcode.name]), "little")
            if data.tell() + size >= len(data):
                raise ValueError("it is cut short")
            kept += b"I%d\nI%d\n" % (data.tell(), size) + pickle.TUPLE2
            data.seek(size, io.SEEK_CUR)
            continue
        if opcode.arg:
            opcode.arg.reader(data)
        if opcode.name != "FRAME":  # Its length no longer holds.
            kept += data[start : data.tell()]
        if opcode.name == "STOP":
            return bytes(kept)


def _place(name: str, array: object, path: Path) -> StoredTensor:
    if not isinstance(array, _Array):
        raise ValueError(f"{name} is not an array")
    dtype = array.dtype.name
    if dtype in DTYPES and math.prod(array.shape) * DTYPES[dtype].itemsize != array.size:
        raise ValueError(f"the size of {name} does not match its shape")
    return StoredTensor(name, path, array.offset, dtype, array.shape, array.is_column_major)
