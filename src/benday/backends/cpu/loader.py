"""From kernels' sources to their addresses. Each is built once, and then found in whichever library has it."""

import os
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from benday.backends.cache import BuildCache, current_cache
from benday.backends.codegen.c_source import function_source, stored_type
from benday.backends.cpu.cores import CORE_MACROS
from benday.backends.cpu.headers import prelude_for
from benday.backends.cpu.runtime import Runtime
from benday.backends.cpu.toolchain import Build, Library, Toolchain, working_toolchain
from benday.base.errors import ToolchainError
from benday.base.platforms import after_fork
from benday.base.sizes import ceil_divide
from benday.ir.types import DType

RUNTIME_SOURCE = '#include "core.c"\n#include "driver.c"\n'
#: The cores beside the runtime's own, by the type in which they multiply.
CORE_SOURCES = {core: f'#define {macro}\n#include "core.c"\n' for core, macro in CORE_MACROS.items() if macro}
RUNTIME_FLAGS = ("-O2", "-ffp-contract=fast")
SLOW_START = "Building Benday's runtime with zig, whose first use on a machine can take a few minutes."
#: Starting a compiler costs about as much as compiling this much text.
SMALLEST_FILE = 6000
#: Jump threading joins two tests of one condition into branches, which can leave a loop scalar.
QUICK_VECTOR_FLAGS = ["-O1", "-ftree-loop-vectorize", "-fexpensive-optimizations", "-fno-thread-jumps"]


def kernel_flags(macros: Collection[str]) -> list[str]:
    """Return the compiler's flags for kernels.

    Floating-point contraction is off, so that a value never depends on what was fused with it.
    A kernel is a few plain loops. gcc's level 1 makes them as fast as level 2 does, in half the time.
    """
    return ["-ffp-contract=off", *(["-O2"] if "__clang__" in macros else QUICK_VECTOR_FLAGS)]


class Loaded(NamedTuple):
    """The addresses of loaded kernels, with the runtime and the libraries that they need."""

    runtime: Runtime
    addresses: list[int]
    libraries: set[Library]  # which stay loaded while this is kept


class Loader:
    """Builds and loads the runtime and kernels, for one compiler and one cache."""

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain, self._lock = toolchain, threading.Lock()
        self._parts: dict[str, Library | Build] = {}  # of the runtime, by source
        self._runtime: Runtime | None = None

    def start_on(self, source: str) -> None:
        with self._lock:
            if source not in self._parts:
                key = self.toolchain.key(source, RUNTIME_FLAGS)
                self._parts[source] = self.toolchain.find(key) or Build(self.toolchain, source, RUNTIME_FLAGS, [key])
                if (
                    source == RUNTIME_SOURCE
                    and self.toolchain.command.is_zig
                    and isinstance(self._parts[source], Build)
                ):
                    print(SLOW_START, file=sys.stderr, flush=True)

    def _finished(self, source: str) -> Library:
        """Wait for a part of the runtime to be built, and try once more if that fails.

        A build that began long ago may have met a Ctrl-C, or a cleared cache.
        """
        with suppress(ToolchainError):
            return self._wait_for(source)
        return self._wait_for(source)

    def _wait_for(self, source: str) -> Library:
        while not isinstance(library := self._parts.get(source), Library):
            self.start_on(source)
            with self._lock:
                if isinstance(build := self._parts.get(source), Build):
                    del self._parts[source]  # so that it starts again if it fails
                    self._parts[source] = build.finish()
        return library

    def _finished_runtime(self) -> Runtime:
        library = self._finished(RUNTIME_SOURCE)
        with self._lock:
            self._runtime = self._runtime or Runtime(library)
            return self._runtime

    def core_for(self, dtype: DType) -> int:
        return self._finished(CORE_SOURCES[dtype]).address(f"benday_core_{stored_type(dtype)}")

    def load(self, sources: Sequence[str], processes: int) -> Loaded:
        """Load the kernels. Those that the cache lacks are built in parallel, in a few files of about equal size."""
        toolchain, flags = self.toolchain, kernel_flags(self.toolchain.macros)
        keys = {source: toolchain.key(function_source("", source), flags) for source in sources}
        found = {source: library for source, key in keys.items() if (library := toolchain.find(key))}
        missing = sorted(keys.keys() - found.keys(), key=lambda source: (-len(source), source))
        count = min(processes, len(missing), ceil_divide(sum(map(len, missing)), SMALLEST_FILE))

        def build(group: list[str]) -> Build:
            functions = "".join(function_source(f"kernel_{keys[source]}", source) for source in group)
            return Build(toolchain, prelude_for(group) + functions, flags, [keys[source] for source in group])

        for group, started in [(group, build(group)) for group in (missing[first::count] for first in range(count))]:
            found |= dict.fromkeys(group, started.finish())
        addresses = [found[source].address(f"kernel_{keys[source]}") for source in sources]
        return Loaded(self._finished_runtime(), addresses, set(found.values()))


@cache
def _loader(command: str, search_path: str | None, cache: BuildCache) -> Loader:
    """Return the loader for a compiler. `search_path` is in the key because another may mean another compiler."""
    return Loader(working_toolchain(command, cache))


def current_loader() -> Loader:
    return _loader(os.environ.get("CC", "").strip(), os.environ.get("PATH"), current_cache())


after_fork(_loader.cache_clear)  # a thread that the child lacks may hold one's lock
