"""The driver, the matmul core and the threads, which every executable shares."""

import ctypes

from benday.backends.cpu.toolchain import Library
from benday.base.mapped import RANGES
from benday.base.platforms import after_fork
from benday.base.system import usable_cores

#: About a millisecond of spinning. With more threads than cores, a spinning one only keeps a working one waiting.
PATIENCE, CROWDED_PATIENCE = 20_000, 20


class Runtime:
    """The loaded native runtime and its thread pools. It stays loaded, since its threads run its code."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(library.address("benday_run"))
        self._new_pool = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(
            library.address("benday_pool")
        )
        #: By size, the pools that no run is using. Runs on several Python threads at once each get their own.
        self._idle: dict[int, list[int]] = {}
        _RUNTIMES.append(self)

    def run(self, settings: ctypes.Structure, threads: int) -> int:
        if threads == 1:
            return int(self._run(ctypes.byref(settings)))
        idle = self._idle.setdefault(threads, [])
        try:
            pool = idle.pop()
        except IndexError:
            pool = self._new_pool(threads, PATIENCE if threads <= usable_cores() else CROWDED_PATIENCE)
        try:
            settings.pool = pool
            return int(self._run(ctypes.byref(settings)))
        finally:
            idle.append(pool)

    def watch_mapped_files(self) -> None:
        """Have the runtime handle faults in mapped files. A process that maps none keeps its signal handlers."""
        if RANGES.any():
            watch = self._library.address("benday_watch_mapped")
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(watch)(RANGES.ctypes.data, len(RANGES))

    def forget_pools(self) -> None:
        self._idle = {}


_RUNTIMES: list[Runtime] = []


def _forget_pools() -> None:
    """Drop the thread pools after a fork, since a child has none of its parent's threads."""
    for runtime in _RUNTIMES:
        runtime.forget_pools()


after_fork(_forget_pools)
