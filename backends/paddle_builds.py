"""Which device Paddle was built for, and the `auto` entry point that follows it."""

import dataclasses
import logging
import os
from typing import NamedTuple

import paddle

from fastdeploy_mtp import host, native
from fastdeploy_mtp.backend import Backend, create_backend
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.errors import InputError


class Build(NamedTuple):
    backend: str  # also Paddle's name for the build
    place: str
    package: str
    visible_devices: str
    versions: str

    @property
    def is_installed(self) -> bool:
        return getattr(paddle, f"is_compiled_with_{self.backend}")()

    @property
    def has_device(self) -> bool:
        return self.is_installed and getattr(paddle.device, self.backend).device_count() > 0

    def select_device(self) -> str:
        """Makes the visible device that is this worker's current, and returns its name."""
        if not self.is_installed:
            raise InputError(
                f"the {self.backend} backend needs {self.package}, and this Paddle was not built "
                f"for it. Uninstall this one, install {self.package} {self.versions} from Paddle's "
                f"own package index, and then run:\n  {native.rebuild_command()}"
            )
        if not self.has_device:
            raise InputError(
                f"{self.package} finds no device. Install its driver, check {self.visible_devices} "
                f"(now {os.environ.get(self.visible_devices)!r}), or pass --backend cpu"
            )
        if host.seat.device >= (count := getattr(paddle.device, self.backend).device_count()):
            raise InputError(
                f"each of the {host.seat.workers} workers on this machine needs a device, but "
                f"{self.package} finds {count}"
            )
        paddle.set_device(place := f"{self.place}:{host.seat.device}")
        return place

    def empty_cache(self) -> None:
        """Paddle would visit every visible device, and take memory on each for a context."""
        paddle.set_flags({f"FLAGS_selected_{self.place}s": str(host.seat.device)})
        getattr(paddle.device, self.backend).empty_cache()


CUDA = Build("cuda", "gpu", "paddlepaddle-gpu", "CUDA_VISIBLE_DEVICES", "3.2.2 to 3.3")
XPU = Build("xpu", "xpu", "paddlepaddle-xpu", "XPU_VISIBLE_DEVICES", "3.3")


def create_default(config: EngineConfig) -> Backend:
    name = "cpu"
    for build in (CUDA, XPU):
        if build.has_device and not config.cpu_isa:
            name = build.backend
        elif build.is_installed and not config.cpu_isa:
            message = "%s finds no device, so the model runs on the CPU."
            logging.getLogger("fastdeploy_mtp").warning(message, build.package)
    return create_backend(dataclasses.replace(config, backend=name))
