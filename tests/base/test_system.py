"""Limits from control groups, in made-up /proc and /sys folders."""

import os
from types import SimpleNamespace

import pytest

from benday.base import system

GIB = 2**30
V2 = "30 25 0:26 %s /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = (
    "33 25 0:29 %(top)s /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "34 25 0:30 %(top)s /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "35 25 0:31 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
)
V1_GROUPS = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/"


def limits_v2(folder, cpu="250000 100000", memory=4 * GIB):
    used = f"anon {GIB}\nfile {2 * GIB}\nanon_thp {GIB}"
    return {f"{folder}/cpu.max": cpu, f"{folder}/memory.max": memory, f"{folder}/memory.stat": used}


def limits_v1(folder, quota=250000, memory=4 * GIB):
    cpu, used = f"cpu,cpuacct/{folder}", f"rss 5\nshmem 7\ntotal_cache {2 * GIB}\ntotal_rss {GIB - 7}\ntotal_shmem 7"
    return {f"{cpu}/cpu.cfs_quota_us": quota, f"{cpu}/cpu.cfs_period_us": 100000} | {
        f"memory/{folder}/memory.limit_in_bytes": memory,
        f"memory/{folder}/memory.stat": used,
    }


LIMITED = {
    "a container under v2": ("0::/", V2 % "/", limits_v2(".")),
    "a service under v2": ("0::/jobs/a", V2 % "/", limits_v2("jobs/a") | limits_v2("jobs/b", "1 100000", 1)),
    "a limit on the parent": ("0::/jobs/a", V2 % "/", limits_v2("jobs") | limits_v2("jobs/a", "max 100000", "max")),
    "a container under v1": (V1_GROUPS, V1 % {"top": "/docker/a"}, limits_v1(".")),
    "a job under v1": (V1_GROUPS, V1 % {"top": "/"}, limits_v1("docker/a") | limits_v1(".", -1, 2**63 - 4096)),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sixteen cores, and 10 GiB free."""
    monkeypatch.setattr(system, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10 * GIB))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def describe(groups, mounts, limits):
        files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        for name, text in (files | {f"sys/fs/cgroup/{name}": each for name, each in limits.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if text else "")

    return describe


@pytest.mark.parametrize("name", LIMITED)
def test_the_processs_own_group_limits_it(name, machine):
    machine(*LIMITED[name])
    assert (system.default_threads(), system.available_bytes()) == (3, 3 * GIB)


@pytest.mark.parametrize("groups", [("", "", {}), ("0::/", V2 % "/", limits_v2(".", "max 100000", "max"))])
def test_no_limit(groups, machine):
    machine(*groups)
    assert (system.default_threads(), system.default_threads(3), system.available_bytes()) == (16, 5, 10 * GIB)


@pytest.mark.parametrize(("text", "threads"), [("1", 1), (" 4,2", 4), ("64", 16), ("0", 16), ("", 16), ("many", 16)])
def test_omp_num_threads(text, threads, machine, monkeypatch):
    machine("", "", {})
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert system.default_threads() == threads


def test_a_mac_has_room_for_all_that_is_not_wired_and_uses_its_performance_cores(monkeypatch):
    def sysctlbyname(name, count, size, new, new_size):
        count._obj.value = {b"hw.perflevel0.physicalcpu": 4}[name]
        return 0

    memory = SimpleNamespace(total=8 * GIB, wired=GIB, available=2 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("psutil.Process", lambda: SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=GIB)))
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(system, "usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("sys.platform", "darwin")
    assert (system.available_bytes(), system.default_threads(), system.default_threads(2)) == (6 * GIB, 4, 2)
