"""The system's C compiler, and the libraries that it builds."""

import _ctypes
import ctypes
import os
import platform
import shlex
import subprocess
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from benday.backends.cache import BuildCache, digest_of
from benday.base.errors import ToolchainError

NATIVE = Path(str(files("benday.backends.cpu") / "native"))
#: No -ffast-math: NaN and infinity mean something here. These only drop errno and traps, which nothing reads.
#: OpenMP's `simd` is a promise about a loop, and needs no library.
COMMON_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-fopenmp-simd",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-pipe",
)
REMEDY = "Install gcc or clang (on Debian: apt install gcc), or set CC to a C compiler."


class Library:
    """It is unloaded when it is dropped, so whoever keeps one of its addresses must keep it too."""

    def __init__(self, path: Path) -> None:
        self._loaded = ctypes.CDLL(str(path))
        weakref.finalize(self, _ctypes.dlclose, self._loaded._handle).atexit = False

    def address(self, symbol: str) -> int:
        return ctypes.cast(self._loaded[symbol], ctypes.c_void_p).value or 0


class Toolchain:
    """A compiler command. Flags in it come after ours, so `CC="gcc -march=x86-64"` chooses another target."""

    def __init__(self, command: str, cache: BuildCache) -> None:
        try:
            self.program, *rest = shlex.split(command)
        except ValueError as error:
            raise ToolchainError(f"CC is {command!r}, which is not a command. {REMEDY}") from error
        options = next((position for position, word in enumerate(rest) if word.startswith("-")), len(rest))
        self.launch, self.own_flags = [self.program, *rest[:options]], rest[options:]  # as in "ccache gcc -g"
        native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
        self.target = [] if any(flag.startswith(("-march", "-mcpu")) for flag in self.own_flags) else [native]
        self._cache = cache
        # The predefined macros name the compiler, its version and every feature of the CPU that it will use.
        macros = self.run(["-E", "-dM", "-x", "c", os.devnull])
        self._identity = digest_of(command, macros, *COMMON_FLAGS, *map(Path.read_bytes, sorted(NATIVE.iterdir())))
        self._libraries: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()  # by name

    def run(self, arguments: Sequence[str]) -> str:
        command = [*self.launch, *self.target, *arguments, *self.own_flags]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        except OSError as error:
            raise ToolchainError(
                f"The C compiler {self.program!r} cannot be run: {error.strerror}. {REMEDY}"
            ) from error
        if done.returncode:
            raise ToolchainError(
                f"The C compiler {self.program!r} failed with status {done.returncode}. {REMEDY}\n{done.stderr[-2000:]}"
            )
        return done.stdout

    def key(self, source: str, flags: Sequence[str]) -> str:
        return digest_of(self._identity, source, *flags)

    def find(self, key: str) -> Library | None:
        """The library that was built with this key among its own, if the cache still has it."""
        name = (self._cache.read(f"{key}.kernel") or b"").decode()
        if (library := self._libraries.get(name)) is None and (path := self._cache.library(name)):
            with suppress(OSError):  # another process has just trimmed it
                library = self._libraries[name] = Library(path)
        return library

    def build(self, source: str, flags: Sequence[str], keys: Iterable[str]) -> Library:
        """It is loaded before it is published, so no other process can take it away."""
        try:
            with self._cache.workspace() as folder:
                text, built = folder / "kernels.c", folder / "kernels.so"
                text.write_text(source)
                self.run([*COMMON_FLAGS, *flags, "-shared", "-I", str(NATIVE), str(text), "-o", str(built), "-lm"])
                built = built.rename(folder / f"{digest_of(built.read_bytes())}.so")
                library = self._libraries[built.name] = Library(built)
                records = [self._cache.record(folder / f"{key}.kernel", built.name.encode()) for key in keys]
                for path in (text.rename(built.with_suffix(".c")), built, *records):
                    self._cache.publish(path)
        except OSError as error:
            raise ToolchainError(
                f"The build cache in {str(self._cache.folder)!r} cannot be used: {error}. "
                "Set BENDAY_CACHE_DIR to a folder that can be written to and executed from."
            ) from error
        return library
