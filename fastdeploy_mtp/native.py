"""Loads the compiled custom ops, after checking that they fit the installed Paddle."""

import ctypes
import functools
import json
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import paddle

from fastdeploy_mtp.errors import EngineError

LIBRARY = Path(__file__).with_name("_custom_ops.so")


def rebuild_command() -> str:
    source = "<the fastdeploy-mtp source folder>"
    try:
        origin = json.loads(
            metadata.distribution("fastdeploy-mtp").read_text("direct_url.json") or ""
        )
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if "vcs_info" in origin:
        source = shlex.quote(f"git+{origin['url']}@{origin['vcs_info']['commit_id']}")
    elif "dir_info" in origin:
        source = "-e " * origin["dir_info"].get("editable", False) + shlex.quote(origin["url"])
    flags = "--no-build-isolation --no-cache-dir --no-deps --force-reinstall"
    return f"{shlex.quote(sys.executable)} -m pip install {flags} {source}"


def check_build(library: Path) -> None:
    if not library.is_file():
        raise EngineError(f"The custom ops are not built. Build them with:\n  {rebuild_command()}")
    contents = library.read_bytes()
    note = re.search(rb"built against paddle ([^\0]+)", contents)
    built_against = note[1].decode() if note else "an unknown version"
    if built_against != paddle.__version__:
        raise EngineError(
            f"The custom ops were built against Paddle {built_against}, but {paddle.__version__} "
            f"is installed. Rebuild them with:\n  {rebuild_command()}"
        )
    if paddle.is_compiled_with_cuda() and b"fdmtp_launch_" not in contents:
        raise EngineError(
            "The custom ops were built without CUDA, but Paddle's GPU build is installed. "
            f"Rebuild them with:\n  {rebuild_command()}"
        )


@functools.cache
def load() -> ctypes.CDLL:
    """Registers the ops with Paddle, and returns the library for its plain C functions."""
    check_build(LIBRARY)
    paddle.base.core.load_op_meta_info_and_register_op(str(LIBRARY))
    library = ctypes.CDLL(str(LIBRARY))
    library.fdmtp_supports_isa.restype = ctypes.c_bool
    library.fdmtp_map_file.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    library.fdmtp_map_file.restype = ctypes.c_bool
    library.fdmtp_replace_with_copy.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_ulong]
    library.fdmtp_replace_with_copy.restype = ctypes.c_bool
    library.fdmtp_has_default_memory_policy.restype = ctypes.c_bool
    library.fdmtp_interleave_pages.restype = ctypes.c_bool
    library.fdmtp_interleave_pages.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_ulong]
    library.fdmtp_matrix_bytes.restype = ctypes.c_size_t
    library.fdmtp_kv_block_bytes.restype = ctypes.c_size_t
    library.fdmtp_end_recording.restype = ctypes.c_void_p
    for function in (library.fdmtp_replay, library.fdmtp_free_recording):
        function.argtypes = [ctypes.c_void_p]
        function.restype = None
    return library


class JobCounts(ctypes.Structure):
    """As in custom_ops/cpu/thread_pool.h."""

    _fields_ = (("barriers", ctypes.c_int), ("most_chunks", ctypes.c_int))


def take_job_counts() -> JobCounts:
    """How the ops since the last call shared out their work."""
    load().fdmtp_take_job_counts(ctypes.byref(counts := JobCounts()))
    return counts


run_op: Any = paddle._C_ops._run_custom_op
