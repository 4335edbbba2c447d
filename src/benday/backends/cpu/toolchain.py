"""The C compiler at work, and the libraries that it builds."""

import ctypes
import os
import re
import subprocess
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from benday.backends.cache import BuildCache, digest_of
from benday.backends.cpu.compilers import REMEDY, Command, find_compilers
from benday.base.errors import ToolchainError
from benday.base.platforms import unload

NATIVE = Path(str(files("benday.backends.cpu") / "native"))
#: Windows's ERROR_SYSTEM_INTEGRITY_POLICY_VIOLATION.
BLOCKED_BY_POLICY = 4551


class Library:
    """A loaded shared library. It is unloaded when dropped, so whoever keeps one of its addresses must keep it too."""

    def __init__(self, path: Path) -> None:
        try:
            self._loaded = ctypes.CDLL(str(path))
        except OSError as error:
            if getattr(error, "winerror", None) != BLOCKED_BY_POLICY:
                raise
            raise ToolchainError(
                "Windows refuses to load the kernels that Benday has compiled, because Smart App Control or your "
                "organization's application control allows only signed libraries. Run Benday under WSL, or turn Smart "
                "App Control off in Windows Security, under App & browser control."
            ) from error
        weakref.finalize(self, unload, self._loaded._handle).atexit = False

    def address(self, symbol: str) -> int:
        return ctypes.cast(self._loaded[symbol], ctypes.c_void_p).value or 0


class Toolchain:
    """A compiler command. Flags in it come after ours, so `CC="gcc -march=x86-64"` chooses another target."""

    def __init__(self, command: Command, cache: BuildCache) -> None:
        self.command = command
        self.program, self.target = self.command.launch[0], self.command.processor_flags()
        self.cache = cache
        # The predefined macros name the compiler, its version and every feature of the CPU that it will use.
        process = self.start(["-E", "-dM", "-x", "c", "-"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        macros, messages = process.communicate()
        self.check(process.returncode, messages)
        self.macros = set(re.findall(r"#define (\w+)", macros.decode(errors="replace")))
        if self.target and "__AVX512VL__" in self.macros:  # compilers prefer half that width, and the core uses it all
            self.target.append("-mprefer-vector-width=512")
        headers = [*sorted(NATIVE.iterdir()), *sorted((NATIVE.parents[1] / "codegen").glob("*.h"))]
        words = *command.launch, *command.own_flags, *self.target, *command.library_flags()
        self._identity = digest_of(*words, macros, *map(Path.read_bytes, headers))
        self.libraries: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()  # by name

    def start(self, arguments: Sequence[str], **streams: Any) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                [*self.command.launch, *self.target, *arguments, *self.command.own_flags],
                stdin=subprocess.DEVNULL,
                **streams,
            )
        except OSError as error:
            raise ToolchainError(
                f"The C compiler {self.program!r} cannot be run: {error.strerror}. {REMEDY}"
            ) from error

    def check(self, status: int, messages: bytes) -> None:
        if status:
            ending = messages.decode(errors="replace")[-2000:]
            raise ToolchainError(f"The C compiler {self.program!r} failed with status {status}. {REMEDY}\n{ending}")

    def version(self) -> str:
        """Return the first line of what the compiler says of itself."""
        answer = self.start(["--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT).communicate()[0]
        return answer.decode(errors="replace").partition("\n")[0].strip()

    def key(self, source: str, flags: Sequence[str]) -> str:
        return digest_of(self._identity, source, *flags)

    def find(self, key: str) -> Library | None:
        """Return the library that was built with this key among its own, if the cache still has it."""
        name = (self.cache.read(f"{key}.kernel") or b"").decode()
        if (library := self.libraries.get(name)) is None and (path := self.cache.library(name)):
            with suppress(OSError):  # another process has just trimmed it
                library = self.libraries[name] = Library(path)
        return library


def working_toolchain(given: str, cache: BuildCache) -> Toolchain:
    """Return the first compiler that runs, as zig does not on an older macOS. `given` is the value of CC."""
    errors = []
    for command in find_compilers(given):
        try:
            return Toolchain(command, cache)
        except ToolchainError as error:
            errors.append(error)
    raise errors[0]


class Build:
    """A library that is being built: the compiler runs from now until `finish`. Dropping it stops the compiler."""

    def __init__(self, toolchain: Toolchain, source: str, flags: Sequence[str], keys: Sequence[str]) -> None:
        self._toolchain, self._keys, self._cleanup = toolchain, keys, ExitStack()
        weakref.finalize(self, _in_this_process(self._cleanup.close))
        with self._explaining():
            self._folder = folder = self._cleanup.enter_context(toolchain.cache.workspace())
            (folder / "kernels.c").write_text(source)
            files = ["-I", str(NATIVE), str(folder / "kernels.c"), "-o", str(folder / "kernels.so"), "-lm"]
            with (folder / "messages").open("wb") as messages:
                # Without a cache folder of its own, zig keeps every object for ever.
                settings = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "zig")}
                line = [*toolchain.command.library_flags(), *flags, *files]
                self._process = toolchain.start(line, stdout=messages, stderr=messages, env=settings)
            self._cleanup.callback(self._process.wait)
            self._cleanup.callback(self._process.terminate)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ToolchainError(
                f"The build cache in {str(self._toolchain.cache.folder)!r} cannot be used: {error}. "
                "Set BENDAY_CACHE_DIR to a folder that can be written to and executed from."
            ) from error

    def finish(self) -> Library:
        """Wait for the compiler, and return the library.

        It is loaded before it is published, so no other process can take it away.
        """
        toolchain, folder = self._toolchain, self._folder
        with self._explaining(), self._cleanup:
            toolchain.check(self._process.wait(), (folder / "messages").read_bytes())
            built = (folder / "kernels.so").rename(folder / f"{digest_of((folder / 'kernels.so').read_bytes())}.so")
            library = toolchain.libraries[built.name] = Library(built)
            records = [toolchain.cache.record(folder / f"{key}.kernel", built.name.encode()) for key in self._keys]
            for path in ((folder / "kernels.c").rename(built.with_suffix(".c")), built, *records):
                toolchain.cache.publish(path)
        return library


def _in_this_process(action: Callable[[], object]) -> Callable[[], object]:
    """Wrap `action` so that it does nothing in a forked child, which must leave its parent's work alone."""
    owner = os.getpid()
    return lambda: os.getpid() == owner and action()
