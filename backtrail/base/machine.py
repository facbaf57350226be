"""What this machine lets a run use."""

import math
import os

import psutil


def usable_cores() -> int:
    """The cores that this process may use, shared out between the ranks that torchrun started here."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def usable_memory() -> float:
    """Bytes of memory. A container or a cluster job may have far less than its machine."""
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            limit: float = int(file.read())
    except (OSError, ValueError):
        limit = math.inf
    return min(psutil.virtual_memory().total, limit) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
