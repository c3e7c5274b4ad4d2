"""The cores and memory that this process may use, inside a container too."""

import math
import os
from pathlib import Path

import psutil

GIB = 1 << 30
CGROUP = Path("/sys/fs/cgroup")


def default_threads(cgroup: Path = CGROUP) -> int:
    """One thread for each physical core, within the affinity mask and the CPU quota."""
    threads = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        threads = min(threads, len(os.sched_getaffinity(0)))
    quota = _numbers(cgroup / "cpu.max") or [
        *_numbers(cgroup / "cpu/cpu.cfs_quota_us"),
        *_numbers(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2:
        threads = min(threads, math.ceil(quota[0] / quota[1]))
    return threads


def available_memory(cgroup: Path = CGROUP) -> int:
    """Bytes that can be allocated without swapping or passing the container's limit."""
    limits = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    # What all of the container's processes hold, without the file cache, which gives way.
    held = max(
        [
            psutil.Process().memory_info().rss,
            *_numbers(cgroup / "memory.stat", "anon "),
            *_numbers(cgroup / "memory/memory.stat", "total_rss "),
        ]
    )
    return max(0, min([psutil.virtual_memory().available, *(limit - held for limit in limits)]))


def _numbers(file: Path, start: str = "") -> list[int]:
    """The numbers on a cgroup file's lines that have this `start`. "max" and -1, for no limit, give none."""
    try:
        lines = file.read_text().splitlines()
    except OSError:
        return []
    return [int(word) for line in lines if line.startswith(start) for word in line.split() if word.isdigit()]
