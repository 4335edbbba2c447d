"""Which cores, how many, and how much memory this process may use."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal

import platformdirs
import psutil

from benday.base.platforms import performance_cores
from benday.base.sizes import ceil_divide

ROOT = Path("/")
#: With bfloat16 instructions (AVX512-BF16 or AMX, or Arm's BFMMLA), in scaled int16, or in float32 after rounding.
Bfloat16Method = Literal["x86 dots", "arm dots", "int16", "widening"]


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the cgroup folders (v1 or v2) whose limits bind this process: its own group's and those above it."""
    own: dict[str, PurePosixPath] = {}
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(group))
    for line in _text(ROOT / "proc/self/mountinfo").splitlines():
        fields = line.split()
        (top, mounted_at), (kind, *_, options) = fields[3:5], fields[fields.index("-") + 1 :]
        path = own.get("" if kind == "cgroup2" else controller)
        if path and (kind == "cgroup2" or (kind == "cgroup" and controller in options.split(","))):
            # A container may see only its own group, mounted at the top.
            inner = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
            yield from (ROOT / mounted_at.lstrip("/") / level for level in (inner, *inner.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _quotas() -> Iterator[int]:
    for folder in _control_groups("cpu"):
        words = " ".join(_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(words) == 2 and words[0].isdecimal():  # no quota is "max" or -1
            yield max(1, ceil_divide(int(words[0]), int(words[1])))


def cache_folder() -> Path:
    """Return the folder in which Benday keeps compiled kernels and tokenized data."""
    return Path(os.environ.get("BENDAY_CACHE_DIR") or platformdirs.user_cache_dir("benday")).absolute()


def usable_cores() -> int:
    """Return how many cores the affinity mask and a container's CPU quota allow this process."""
    return min([len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, *_quotas()])


@cache
def bfloat16_method() -> Bfloat16Method:
    """Return the fastest way in which this processor can multiply under `precision="bfloat16"`."""
    listed = re.search(r"^(flags|Features)\s*:(.*)", _text(ROOT / "proc/cpuinfo"), re.MULTILINE)
    flags = listed[2].split() if listed else []
    if platform.machine().lower() in ("x86_64", "amd64"):
        return "x86 dots" if "avx512_bf16" in flags else "int16"
    return "arm dots" if "bf16" in flags else "widening"


def default_threads(processes: int = 1) -> int:
    """Return the thread count for one of `processes` that share the cores, capped by OMP_NUM_THREADS.

    Job scripts use that variable to hold every library back. A Mac's efficiency cores are left out, since each kernel
    would wait for them.
    """
    fast_cores = min(usable_cores(), performance_cores() or usable_cores())
    cores, asked = max(1, fast_cores // processes), os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked) or cores) if asked.isdecimal() else cores


def _available_in_cgroups() -> Iterator[int]:
    """Yield the bytes available under each cgroup limit. Cached files can be evicted, so they do not count as used."""
    for folder in _control_groups("memory"):
        limit = (_text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")).strip()
        if limit.isdecimal():
            counts = dict(re.findall(r"(\w+) (\d+)", _text(folder / "memory.stat")))
            used = ("total_rss", "total_shmem") if "total_rss" in counts else ("anon", "shmem")  # v1 or v2
            yield int(limit) - sum(int(counts.get(name, 0)) for name in used)


def _available_under_ulimit() -> list[int]:
    """Return the bytes available under each ulimit.

    Batch systems limit a job's address space (ulimit -v) or its data segment (ulimit -d).
    """
    available: list[int] = []
    if sys.platform == "linux":
        process = psutil.Process()
        for resource, counter in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            limit = process.rlimit(resource)[0]
            if limit != psutil.RLIM_INFINITY:
                available.append(max(limit - int(getattr(process.memory_info(), counter)), 0))
    return available


def available_bytes() -> int:
    """Return how much more memory this process can have.

    macOS compresses or evicts other programs' memory to make room, so there only wired memory is out of reach.
    """
    if sys.platform == "darwin":
        memory = psutil.virtual_memory()
        return max(memory.total - memory.wired - psutil.Process().memory_info().rss, memory.available)
    return min([psutil.virtual_memory().available, *_available_in_cgroups(), *_available_under_ulimit()])


def physical_bytes() -> int:
    return psutil.virtual_memory().total
