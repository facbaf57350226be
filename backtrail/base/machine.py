"""What this machine lets a run use. A container or a cluster job may have far less than its machine."""

import functools
import math
import os
import signal
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# Ctrl-C, a scheduler's request to stop, and Windows' Ctrl-Break.
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name))


def usable_cores() -> int:
    """The cores that this process may use, shared out between the ranks that torchrun started here."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(min(cores, cpu_quota())) // _local_ranks(), 1)


def usable_memory() -> float:
    """Bytes of memory, shared out likewise."""
    return min(psutil.virtual_memory().total, memory_limit()) / _local_ranks()


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def memory_limit(root: Path = Path("/")) -> float:
    """The tightest limit on this process's cgroup and those above it, in bytes."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [limit for group in _cgroups(root, "memory") for name in names for limit in _numbers(group / name)]
    return min(limits, default=math.inf)


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """Likewise in cores. A quota does not show in the affinity mask."""
    quotas = [math.inf]
    for group in _cgroups(root, "cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        quotas += [pair[0] / pair[1] for pair in (version_1, _numbers(group / "cpu.max")) if len(pair) == 2]
    return min(quotas)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, under cgroup v1 and v2.

    A container may be told its group's path on the host, yet have that group mounted as the top. The deeper folders
    are then absent, and the top one has the limit.
    """
    top = root / "sys/fs/cgroup"
    yield from (top, top / controller)
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = PurePosixPath(path).parts[1:]
            for mount in {top / controllers, top / controller} if controllers else {top}:
                yield from (mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _numbers(path: Path) -> list[int]:
    """`max` and −1 mean no limit, and are left out."""
    return [int(word) for word in _text(path).split() if word.isdigit() and int(word) > 0]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
