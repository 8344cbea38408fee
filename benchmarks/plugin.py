"""Gives new engines a back end of the benchmark's own, without installing anything."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def installed(folder: Path, name: str, entry_point: str) -> Iterator[None]:
    """The processes that start meanwhile also find the packages in `folder` and in the checkout."""
    (package := folder / f"{name}-0.dist-info").mkdir(exist_ok=True)
    (package / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        f"[fastdeploy_mtp.backends]\n{name} = {entry_point}\n"
    )
    if not (backends := folder / "fastdeploy_mtp_backends").exists():
        backends.symlink_to(ROOT / "backends")
    paths = filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, {"PYTHONPATH": os.pathsep.join(paths)}):
        yield
