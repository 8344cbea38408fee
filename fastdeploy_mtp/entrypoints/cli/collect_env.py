"""What `collect-env` prints. It must work on a broken install too."""

import contextlib
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from fastdeploy_mtp import host
from fastdeploy_mtp.backend import ENTRY_POINT_GROUP, create_backend
from fastdeploy_mtp.config import EngineConfig

_PACKAGES = (
    "fastdeploy-mtp paddlepaddle paddlepaddle-gpu paddlepaddle-xpu triton cuda-bindings numpy "
    "tokenizers llguidance"
)


def processor_name() -> str:
    """With its numbers, since a virtual machine's name may not tell generations apart."""
    with contextlib.suppress(OSError, KeyError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {name.strip(): value.strip() for name, _, value in lines}
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.machine()


def describe() -> Iterator[tuple[str, str]]:
    yield "system", platform.platform()
    yield "python", platform.python_version()
    yield "processor", processor_name()
    yield "usable cores", str(host.usable_cores())
    yield "available memory", f"{host.available_memory() >> 20:,} MiB"
    for name in _PACKAGES.split():
        for installed in list(metadata.distributions(name=name))[:1]:
            yield name, installed.version
    yield "back ends", ", ".join(sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names))
    try:
        yield "default back end", create_backend(EngineConfig("none")).description
    except Exception as error:
        yield "default back end", f"fails: {error}"
