"""From kernels' sources to their addresses. Each is built once, and then found in whichever library has it."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from benday.backends.cache import BuildCache, current_cache
from benday.backends.codegen.c_source import function_source
from benday.backends.cpu.runtime import Runtime
from benday.backends.cpu.toolchain import Library, Toolchain
from benday.base.errors import Error
from benday.base.sizes import ceil_divide

PRELUDE = '#include "attention.c"\n'
KERNEL_FLAGS = ("-ffp-contract=off",)
RUNTIME_SOURCE, RUNTIME_FLAGS = '#include "core.c"\n#include "driver.c"\n', ("-ffp-contract=fast", "-pthread")
#: Starting a compiler costs about as much as compiling this much text.
SMALLEST_FILE = 6000


class Loaded(NamedTuple):
    runtime: Runtime
    addresses: list[int]
    libraries: set[Library]  # which stay loaded while this is kept


class Loader:
    """For one compiler and one cache."""

    def __init__(self, command: str, cache: BuildCache) -> None:
        self._command, self._cache = command, cache
        self._toolchain_lock, self._runtime_lock = threading.Lock(), threading.Lock()
        self._toolchain: Toolchain | None = None
        self._runtime: Runtime | None = None

    def toolchain(self) -> Toolchain:
        with self._toolchain_lock:
            self._toolchain = self._toolchain or Toolchain(self._command, self._cache)
            return self._toolchain

    def runtime(self) -> Runtime:
        with self._runtime_lock:
            if self._runtime is None:
                toolchain = self.toolchain()
                key = toolchain.key(RUNTIME_SOURCE, RUNTIME_FLAGS)
                self._runtime = Runtime(toolchain.find(key) or toolchain.build(RUNTIME_SOURCE, RUNTIME_FLAGS, [key]))
            return self._runtime

    def start_on_runtime(self) -> None:
        """In the background. If that fails, `load` tries again and says why."""

        def attempt() -> None:
            with suppress(Error):
                self.runtime()

        if self._runtime is None:
            threading.Thread(target=attempt).start()

    def load(self, sources: Sequence[str], processes: int) -> Loaded:
        """Those that the cache lacks are built side by side, in a few files of about equal size."""
        toolchain = self.toolchain()
        keys = {source: toolchain.key(PRELUDE + function_source("", source), KERNEL_FLAGS) for source in sources}
        found = {source: library for source, key in keys.items() if (library := toolchain.find(key))}
        missing = sorted(keys.keys() - found.keys(), key=lambda source: (-len(source), source))
        count = min(processes, len(missing), ceil_divide(sum(map(len, missing)), SMALLEST_FILE))

        def build(group: list[str]) -> dict[str, Library]:
            text = PRELUDE + "".join(function_source(f"kernel_{keys[source]}", source) for source in group)
            return dict.fromkeys(group, toolchain.build(text, KERNEL_FLAGS, map(keys.__getitem__, group)))

        if missing:
            with ThreadPoolExecutor(count) as pool:
                found.update(
                    pair
                    for built in pool.map(build, (missing[n::count] for n in range(count)))
                    for pair in built.items()
                )
        addresses = [found[source].address(f"kernel_{keys[source]}") for source in sources]
        return Loaded(self.runtime(), addresses, set(found.values()))


@cache
def _loader(command: str, search_path: str | None, cache: BuildCache) -> Loader:
    """Another search path may mean another compiler."""
    return Loader(command, cache)


def current_loader() -> Loader:
    return _loader(os.environ.get("CC", "").strip() or "cc", os.environ.get("PATH"), current_cache())


os.register_at_fork(after_in_child=_loader.cache_clear)  # a thread that the child lacks may hold one's lock
