import os
import subprocess
import sys

import psutil
import pytest

from halfbyte.kernels.host import GIB, available_memory, default_threads


@pytest.mark.parametrize(
    ("limit_file", "held_key"), [("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")]
)
def test_what_a_containers_other_processes_hold_is_not_available(tmp_path, limit_file, held_key):
    limit = tmp_path / limit_file
    limit.parent.mkdir(exist_ok=True)
    limit.write_text(f"{64 * GIB}\n")
    limit.with_name("memory.stat").write_text(f"file 9000\n{held_key} {64 * GIB - 1000}\n{held_key}_thp 0\n")
    assert available_memory(tmp_path) == 1000


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def smt(*cores):
    """Each core is its logical CPUs."""
    return {
        f"system/cpu/cpu{cpu}/topology/thread_siblings_list": ",".join(map(str, core))
        for core in cores
        for cpu in core
    }


def arm(*capacities):
    ranks = {f"system/cpu/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}
    return ranks | smt(*([cpu] for cpu in range(len(capacities))))


EIGHT_CORES = smt(*([cpu, cpu + 8] for cpu in range(8)))
HYBRID = smt(*([cpu, cpu + 1] for cpu in range(0, 12, 2)), *([cpu] for cpu in range(12, 20)))
HYBRID |= {"cpu_core/cpus": "0-11"}
THREE_TIERS = arm(*[160] * 4, 498, 498, 1024, 1024)


@pytest.fixture
def threads_on(tmp_path, monkeypatch):
    def threads(devices, mask, groups=None, membership="0::/"):
        write_tree(tmp_path / "devices", devices)
        write_tree(tmp_path / "cgroup", groups or {})
        write_tree(tmp_path, {"membership": membership})
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask), raising=False)
        return default_threads(tmp_path / "cgroup", tmp_path / "membership", tmp_path / "devices")

    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    return threads


@pytest.mark.parametrize(
    ("devices", "mask", "expected"),
    [
        pytest.param(EIGHT_CORES, range(16), 8, id="SMT"),
        pytest.param(EIGHT_CORES, [0, 8, 1, 9, 2], 3, id="siblings in a mask"),
        pytest.param(HYBRID, range(20), 6, id="Intel hybrid"),
        pytest.param(HYBRID, range(8, 16), 2, id="a mask over both kinds"),
        pytest.param(HYBRID, range(12, 16), 4, id="a mask of efficiency cores"),
        pytest.param(EIGHT_CORES | {"cpu_core/cpus": "0-1,4,8-9"}, range(16), 3, id="a list with gaps"),
        pytest.param(arm(397, 397, 414, 414, 1002, 1002, 1024, 1024), range(8), 4, id="big.LITTLE"),
        pytest.param(THREE_TIERS, range(8), 4, id="three tiers"),
        pytest.param(THREE_TIERS, range(4, 8), 4, id="a mask of the upper two tiers"),
        pytest.param(arm(*[765] * 6, 1024, 1024), range(8), 8, id="two fast tiers"),
        pytest.param(arm(*[1024] * 4), range(4), 4, id="one tier"),
        pytest.param({}, range(24), 12, id="no sysfs"),
        pytest.param({}, range(3), 3, id="no sysfs and a mask"),
    ],
)
def test_the_default_is_a_thread_for_each_performance_core(threads_on, devices, mask, expected):
    assert threads_on(devices, mask) == expected


def v1_quota(group, microseconds):
    return {f"cpu/{group}/cpu.cfs_quota_us": microseconds, f"cpu/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/a.slice/b:c.service", {"a.slice/b:c.service/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "cpu.max": "200000 50000"}, 4),
        ("0::/a/b", {"a/other/cpu.max": "100000 100000", "a/b/cpu.max": "3200000 100000"}, 8),
        ("0::/docker/1f", {"cpu.max": "10000 100000"}, 1),
        ("4:cpu,cpuacct:/a/b\n3:cpuset:/c\n0::/c", v1_quota("a/b", -1) | v1_quota("a", 500000), 5),
        ("", v1_quota(".", 200000), 2),
    ],
)
def test_the_least_quota_from_the_own_cgroup_upwards_binds(threads_on, membership, groups, expected):
    assert threads_on(EIGHT_CORES, range(16), groups, membership) == expected


@pytest.mark.parametrize(("answer", "expected"), [(b"8\n", 8), (b"", 12)])
def test_a_mac_is_asked_for_its_performance_cores(threads_on, monkeypatch, answer, expected):
    def sysctl(command, **_):
        assert command[1:] == ["-n", "hw.perflevel0.physicalcpu"]
        return subprocess.CompletedProcess(command, 0, answer)

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(subprocess, "run", sysctl)
    assert threads_on({}, range(12)) == expected


def test_the_memory_limit_of_a_parent_cgroup_binds(tmp_path):
    parent = {"a/memory.max": 64 * GIB, "a/memory.stat": f"anon {64 * GIB - 1000}"}
    write_tree(tmp_path, parent | {"a/b/memory.max": "max", "membership": "0::/a/b"})
    assert available_memory(tmp_path, tmp_path / "membership") == 1000
