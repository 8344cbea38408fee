"""Workers on different machines read their own copies of the files. This checks that they agree."""

import hashlib
from importlib import metadata

import msgspec

from fastdeploy_mtp.backend import Backend
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.model_folder import read_settings
from fastdeploy_mtp.ipc.stage_messages import Identity
from fastdeploy_mtp.loader.plan import LoadPlan


def identify(plan: LoadPlan, backend: Backend) -> Identity:
    files, scales = plan.files, plan.scales.by_layer.values()
    return Identity(
        backend=backend.arithmetic,
        weights=files.fingerprint,
        model_config=_digest(read_settings(files.folder, "config.json")),
        mtp_head=files.head.checkpoint.fingerprint() if files.head else "",
        kv_scales=_digest([(s.steps.tobytes(), s.zero_points.tobytes()) for s in scales]),
        probe=_digest([probe.inputs.tobytes() for probe in plan.probes.values()]),
        release=metadata.version("fastdeploy-mtp"),
    )


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value, order="sorted")).hexdigest()


def compare_identities(ours: Identity, theirs: Identity, whose: str) -> None:
    if ours.backend != theirs.backend:
        raise InputError(
            f"{whose} would run on {theirs.backend}, but stage 0 on {ours.backend}. Choose one for "
            "all with backend and cpu_isa"
        )
    for name in Identity.__struct_fields__:
        if getattr(ours, name) != getattr(theirs, name):
            raise InputError(f"{whose} differs from stage 0 in its {name.replace('_', ' ')}")
