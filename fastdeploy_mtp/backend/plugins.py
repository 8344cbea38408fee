"""Finds the back end that an engine's options name, among the installed entry points."""

from importlib import metadata

from fastdeploy_mtp.backend.protocol import Backend
from fastdeploy_mtp.config import EngineConfig, refuse_unknown
from fastdeploy_mtp.errors import EngineError, InputError

ENTRY_POINT_GROUP = "fastdeploy_mtp.backends"


def create_backend(config: EngineConfig) -> Backend:
    adapters = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if config.backend == "gpu" and "gpu" not in adapters.names:  # Paddle's word for it
        raise InputError("backend 'gpu' is not supported. Did you mean 'cuda'?")
    refuse_unknown("backend", [config.backend], sorted(adapters.names))
    adapter = adapters[config.backend]
    try:
        return adapter.load()(config)
    except (InputError, EngineError):
        raise
    except Exception as error:  # A plug-in or a driver can raise anything.
        raise EngineError(
            f"the {adapter.name} backend ({adapter.value}) could not start: "
            f"{type(error).__name__}: {error}"
        ) from error


def refuse_cpu_options(config: EngineConfig, backend: str) -> None:
    for name in ("cpu_isa", "num_threads"):
        if getattr(config, name):
            raise InputError(f"{name} does not apply to the {backend} backend")
