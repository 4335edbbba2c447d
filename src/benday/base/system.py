"""How much memory this process can still have."""

import os
import re
from pathlib import Path

MEMORY_INFO = Path("/proc/meminfo")
CONTROL_GROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    if not MEMORY_INFO.exists():
        return physical_bytes()
    available = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", MEMORY_INFO.read_text())[0])
    limit, statistics = CONTROL_GROUP / "memory.max", CONTROL_GROUP / "memory.stat"
    if limit.exists() and limit.read_text().strip().isdecimal():  # in a container; cached files can be given back
        used = int(re.findall(r"^anon (\d+)", statistics.read_text(), re.MULTILINE)[0])
        return min(available, int(limit.read_text()) - used)
    return available


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
