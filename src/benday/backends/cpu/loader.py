"""From kernels' sources to their addresses. Each is built once, and then found in whichever library has it."""

import os
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from benday.backends.cache import BuildCache, current_cache
from benday.backends.codegen.c_source import function_source
from benday.backends.cpu.runtime import Runtime
from benday.backends.cpu.toolchain import Build, Library, Toolchain
from benday.base.errors import ToolchainError
from benday.base.sizes import ceil_divide

PRELUDE = '#include "scalar.h"\n'
RUNTIME_SOURCE = '#include "core.c"\n#include "driver.c"\n'
DOUBLES_SOURCE = '#define DOUBLES\n#include "core.c"\n'
RUNTIME_FLAGS = ("-O2", "-ffp-contract=fast", "-pthread")
#: Starting a compiler costs about as much as compiling this much text.
SMALLEST_FILE = 6000
QUICK_VECTOR_FLAGS = ["-O1", "-ftree-loop-vectorize", "-fexpensive-optimizations"]


def _kernel_flags(macros: Collection[str]) -> list[str]:
    """Contraction is off, so that a value never depends on what was fused with it.

    A kernel is a few plain loops. gcc's level 1 makes them as fast as level 2 does, in half the time.
    """
    return ["-ffp-contract=off", *(["-O2"] if "__clang__" in macros else QUICK_VECTOR_FLAGS)]


class Loaded(NamedTuple):
    runtime: Runtime
    addresses: list[int]
    libraries: set[Library]  # which stay loaded while this is kept


class Loader:
    """For one compiler and one cache."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain, self._lock = toolchain, threading.Lock()
        self._runtime: Runtime | Build | None = None
        self._doubles: Library | None = None

    def start_on_runtime(self) -> None:
        with self._lock:
            if self._runtime is None:
                library = self._toolchain.find(key := self._toolchain.key(RUNTIME_SOURCE, RUNTIME_FLAGS))
                self._runtime = (
                    Runtime(library) if library else Build(self._toolchain, RUNTIME_SOURCE, RUNTIME_FLAGS, [key])
                )

    def _finished_runtime(self) -> Runtime:
        """A build that began long ago may have met a Ctrl-C, or a cleared cache. So only a second failure counts."""
        with suppress(ToolchainError):
            return self._wait_for_runtime()
        return self._wait_for_runtime()

    def _wait_for_runtime(self) -> Runtime:
        while not isinstance(self._runtime, Runtime):
            self.start_on_runtime()
            with self._lock:
                if isinstance(build := self._runtime, Build):
                    self._runtime = None  # so that it starts again if it fails
                    self._runtime = Runtime(build.finish())
        return self._runtime

    def core_for_doubles(self) -> int:
        with self._lock:
            key = self._toolchain.key(DOUBLES_SOURCE, RUNTIME_FLAGS)
            self._doubles = (
                self._doubles
                or self._toolchain.find(key)
                or Build(self._toolchain, DOUBLES_SOURCE, RUNTIME_FLAGS, [key]).finish()
            )
            return self._doubles.address("benday_core_f64")

    def load(self, sources: Sequence[str], processes: int) -> Loaded:
        """Those that the cache lacks are built side by side, in a few files of about equal size."""
        toolchain, flags = self._toolchain, _kernel_flags(self._toolchain.macros)
        keys = {source: toolchain.key(PRELUDE + function_source("", source), flags) for source in sources}
        found = {source: library for source, key in keys.items() if (library := toolchain.find(key))}
        missing = sorted(keys.keys() - found.keys(), key=lambda source: (-len(source), source))
        count = min(processes, len(missing), ceil_divide(sum(map(len, missing)), SMALLEST_FILE))

        def build(group: list[str]) -> Build:
            text = PRELUDE + "".join(function_source(f"kernel_{keys[source]}", source) for source in group)
            return Build(toolchain, text, flags, [keys[source] for source in group])

        for group, started in [(group, build(group)) for group in (missing[first::count] for first in range(count))]:
            found |= dict.fromkeys(group, started.finish())
        addresses = [found[source].address(f"kernel_{keys[source]}") for source in sources]
        return Loaded(self._finished_runtime(), addresses, set(found.values()))


@cache
def _loader(command: str, search_path: str | None, cache: BuildCache) -> Loader:
    """Another search path may mean another compiler."""
    return Loader(Toolchain(command, cache))


def current_loader() -> Loader:
    return _loader(os.environ.get("CC", "").strip() or "cc", os.environ.get("PATH"), current_cache())


os.register_at_fork(after_in_child=_loader.cache_clear)  # a thread that the child lacks may hold one's lock
