"""What this process may really use, containers' limits included."""

import contextlib
import ctypes
import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Seat:
    """This process among the workers of one engine on this machine."""

    device: int = 0  # among the visible cards
    workers: int = 1  # They take equal shares of the cores and the memory.


seat = Seat()


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """This process's control group and its ancestors, in both cgroup layouts."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    folders = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        group = Path(path.lstrip("/"))
        folders += [mount / each for each in (group, *group.parents)]
    return folders


def _words(*files: Path) -> list[str]:
    return [word for file in files if file.is_file() for word in file.read_text().split()]


def usable_cores(root: Path = Path("/")) -> int:
    """A share of the least of the physical cores, the affinity mask and the CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for folder in _cgroup_folders(root, "cpu"):
        quota = _words(
            folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(math.floor(int(quota[0]) / int(quota[1])))
    return max(1, min(limits) // seat.workers)


def numa_nodes(root: Path = Path("/")) -> list[int]:
    """Those that have a core on which this process may run."""
    folder, cores = root / "sys/devices/system/node", os.sched_getaffinity(0)
    names = {f"cpu{core}" for core in cores}
    links = (link for link in folder.glob("node*/cpu*") if link.name in names)
    return sorted({int(link.parent.name.removeprefix("node")) for link in links})


def return_freed_memory() -> None:
    """glibc otherwise keeps some of what loading the weights went through."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping or passing a memory limit."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        limit = _words(folder / "memory.max", folder / "memory.limit_in_bytes")
        usage = _words(folder / "memory.current", folder / "memory.usage_in_bytes")
        if not (limit and usage and limit[0].isdigit()):
            continue
        # Cached files count as used, but give way on demand.
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        cached = sum(int(stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        limits.append(int(limit[0]) - int(usage[0]) + cached)
    return max(0, min(limits) // seat.workers)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def mebibytes(size: int) -> str:
    return f"{round(size / 2**20):,} MiB"
