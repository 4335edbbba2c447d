"""Checks many cases with few runs of the C compiler, whose start takes longer than a small kernel does."""

import math
import threading
from unittest import mock

import pytest

from benday.backends.cpu.loader import Loader

CASES_IN_A_GROUP = 30


def in_groups(cases, title, marks=()):
    """Deals a mapping of named cases out to the parameters of a test, so that each group has cases of every kind."""
    items, count = list(cases.items()), math.ceil(len(cases) / CASES_IN_A_GROUP)
    return [pytest.param(dict(items[first::count]), id=f"{title} {first + 1}", marks=marks) for first in range(count)]


class _Check(threading.Thread):
    """One case's check. It runs only during `advance`, so the checks never run at the same time."""

    def __init__(self, name, check, case):
        super().__init__(name=name, daemon=True)
        self._check, self._case = check, case
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self.wanted = self.result = self.error = None
        self.start()

    def run(self):
        self._may_run.acquire()
        try:
            self.result = self._check(self._case)
        except BaseException as error:  # pytest's own failures are no Exception
            error.add_note(f"The case is {self.name}.")
            self.error = error
        self._has_paused.release()

    def wait_for(self, loader, sources):
        self.wanted = loader, sources
        self._has_paused.release()
        self._may_run.acquire()

    def advance(self):
        """Lets it run until it needs kernels, and returns whether it does. If not, it has ended."""
        self.wanted = None
        self._may_run.release()
        self._has_paused.acquire()
        return self.wanted is not None


def check_together(check, cases):
    """Calls `check` on each value of the mapping `cases`, and returns the results by name or raises all the failures.

    A check pauses where it would build kernels. Once all have paused, one compiler builds what they need.
    """
    load = Loader.load

    def pause_and_load(loader, sources, processes):
        if isinstance(thread := threading.current_thread(), _Check):
            thread.wait_for(loader, sources)
        return load(loader, sources, processes)

    unfinished = checks = [_Check(str(name), check, case) for name, case in cases.items()]
    with mock.patch.object(Loader, "load", pause_and_load):
        while unfinished := [thread for thread in unfinished if thread.advance()]:
            loader = unfinished[0].wanted[0]
            _still_loaded = load(loader, [source for thread in unfinished for source in thread.wanted[1]], 1)
    if errors := [thread.error for thread in checks if thread.error]:
        raise BaseExceptionGroup(f"{len(errors)} of {len(checks)} cases failed", errors)
    return {name: thread.result for name, thread in zip(cases, checks, strict=True)}
