"""The driver, the matmul core and the threads, which every image shares."""

import ctypes
import os

from benday.backends.cpu.toolchain import Library
from benday.base.mapped import RANGES
from benday.base.system import usable_cores

#: About a millisecond of spinning. With more threads than cores, a spinning one only keeps a working one waiting.
PATIENCE, CROWDED_PATIENCE = 20_000, 20


class Runtime:
    """It stays loaded, since its threads run its code."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(library.address("benday_run"))
        self._new_team = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(
            library.address("benday_team")
        )
        #: By size, the teams that no run is using. Runs on several Python threads at once each get their own.
        self._idle: dict[int, list[int]] = {}
        _RUNTIMES.append(self)

    def run(self, settings: ctypes.Structure, threads: int) -> int:
        if threads == 1:
            return int(self._run(ctypes.byref(settings)))
        idle = self._idle.setdefault(threads, [])
        try:
            team = idle.pop()
        except IndexError:
            team = self._new_team(threads, PATIENCE if threads <= usable_cores() else CROWDED_PATIENCE)
        try:
            settings.team = team
            return int(self._run(ctypes.byref(settings)))
        finally:
            idle.append(team)

    def watch_mapped_files(self) -> None:
        """A process that maps none keeps its signal handlers as they are."""
        if RANGES.any():
            watch = self._library.address("benday_watch_mapped")
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(watch)(RANGES.ctypes.data, len(RANGES))

    def forget_teams(self) -> None:
        self._idle = {}


_RUNTIMES: list[Runtime] = []


def _after_fork() -> None:
    """A child has none of its parent's threads."""
    for runtime in _RUNTIMES:
        runtime.forget_teams()


os.register_at_fork(after_in_child=_after_fork)
