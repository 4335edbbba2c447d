"""How many threads the next call uses. Results never depend on it."""

import os
import time

#: The weight of one call in the running averages.
SMOOTHING = 0.2
#: Time on one thread for each second lost waiting, so that trying the others again costs little.
BACKOFF = 30
LONGEST_BACKOFF_SECONDS = 0.25

_threads_started_in: int | None = None


class Threads:
    """An OpenMP region waits for all its threads as it opens and closes. When other processes hold the cores, that
    takes a whole time slice, which is many times a small step. Such a step then runs on one thread for a while.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._working = self._waiting = self._alone_until = 0.0

    def choose(self) -> int:
        global _threads_started_in
        if self._count == 1 or time.perf_counter() < self._alone_until:
            return 1
        _threads_started_in = _threads_started_in or os.getpid()
        # OpenMP's threads do not survive a fork, and a child that waited for them would hang.
        return self._count if _threads_started_in == os.getpid() else 1

    def record(self, working: float, waiting: float) -> None:
        """The seconds that a call on several threads spent in its kernels, and in opening and closing the region."""
        self._working += SMOOTHING * (working - self._working)
        self._waiting += SMOOTHING * (waiting - self._waiting)
        if min(waiting, self._waiting) > self._working * (self._count - 1):
            self._alone_until = time.perf_counter() + min(BACKOFF * self._waiting, LONGEST_BACKOFF_SECONDS)
