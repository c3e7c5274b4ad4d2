"""The cores and memory that this process may use, inside a container too."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

import psutil

GIB = 1 << 30
CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
DEVICES = Path("/sys/devices")
# An Arm chip's slowest cores are efficiency cores if they have under this share of the fastest's capacity.
LITTLE_SHARE = 2 / 3
TIER_SPREAD = 1.15  # cores of one design differ a little in capacity, by their clocks


def may_have_gpu(devices: Path = Path("/dev")) -> bool:
    """Whether an NVIDIA driver is there, and its GPUs are not hidden. It needs no torch, and opens no GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(shutil.which("nvidia-smi")) or (devices / "nvidiactl").exists()


def default_threads(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP, devices: Path = DEVICES) -> int:
    """One thread for each physical performance core, within the affinity mask and the CPU quota."""
    quotas = [_numbers(group / "cpu.max") for group in _own_groups(cgroup, membership)]
    quotas += [
        _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        for group in _own_groups(cgroup, membership, "cpu")
    ]
    allowed = (math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)
    return min([_performance_cores(devices), *allowed])


def available_memory(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """Bytes that can be allocated without swapping or passing the container's limit."""
    spare, own = [psutil.virtual_memory().available], psutil.Process().memory_info().rss
    for controller, limit_file, held_key in (
        ("", "memory.max", "anon "),
        ("memory", "memory.limit_in_bytes", "total_rss "),
    ):
        for group in _own_groups(cgroup, membership, controller):
            for limit in _numbers(group / limit_file):
                # What all of the group's processes hold, without the file cache, which gives way.
                spare.append(limit - max([own, *_numbers(group / "memory.stat", held_key)]))
    return max(0, min(spare))


def _performance_cores(devices: Path) -> int:
    """Those in the affinity mask, or the mask's other cores if it has none."""
    if sys.platform == "darwin" and (cores := _apple_performance_cores()):
        return cores
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return physical
    allowed = os.sched_getaffinity(0)
    chosen = (allowed & _fast_cpus(devices)) or allowed
    siblings = {_text(devices / f"system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in chosen}
    return min(physical, len(chosen)) if "" in siblings else len(siblings)


def _apple_performance_cores() -> int:
    """0 before macOS 12, which does not say."""
    try:
        answer = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
        return int(answer.stdout)
    except (OSError, ValueError):
        return 0


def _fast_cpus(devices: Path) -> set[int]:
    """The logical CPUs that are not on efficiency cores. It is empty where Linux does not rank them."""
    if intel := _text(devices / "cpu_core/cpus"):  # such as 0-11,16
        spans = (span.split("-") for span in intel.split(","))
        return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    capacities = {
        int(file.parent.name.removeprefix("cpu")): capacity
        for file in devices.glob("system/cpu/cpu[0-9]*/cpu_capacity")
        for capacity in _numbers(file)
    }
    least, most = min(capacities.values(), default=0), max(capacities.values(), default=0)
    if least >= LITTLE_SHARE * most:
        return set(capacities)
    return {cpu for cpu, capacity in capacities.items() if capacity > TIER_SPREAD * least}


def _own_groups(cgroup: Path, membership: Path, controller: str = "") -> list[Path]:
    """This process's cgroup and those above it, whose limits all bind. Only cgroup v1 has a `controller`.

    A container may be told the host's path to its group while it sees that group as the root.
    """
    own = PurePosixPath()
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
    return [cgroup / controller / group for group in (own, *own.parents)]


def _numbers(file: Path, start: str = "") -> list[int]:
    """The numbers on a file's lines that have this `start`. "max" and -1, for no limit, give none."""
    lines = _text(file).splitlines()
    return [int(word) for line in lines if line.startswith(start) for word in line.split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
