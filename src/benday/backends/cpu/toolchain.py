"""The system's C compiler, and a cache of what it has built."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.resources import files
from pathlib import Path

import platformdirs
from filelock import FileLock

from benday.base.errors import ToolchainError
from benday.base.system import usable_cores

NATIVE = Path(str(files("benday.backends.cpu") / "native"))
#: No -ffast-math: NaN and infinity mean something here. These only drop errno and traps, which nothing reads.
COMMON_FLAGS = ("-std=gnu11", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fno-strict-aliasing")
KERNEL_FLAGS = ("-fopenmp-simd", "-ffp-contract=off")
REMEDY = "Install gcc or clang (on Debian: apt install gcc), or set CC to a C compiler."


def cache_folder() -> Path:
    return Path(os.environ.get("BENDAY_CACHE_DIR") or platformdirs.user_cache_dir("benday")).absolute()


class Toolchain:
    """A compiler command. Flags in it come after ours, so `CC="gcc -march=x86-64"` chooses another target."""

    def __init__(self, command: str) -> None:
        try:
            self.program, *rest = shlex.split(command)
        except ValueError as error:
            raise ToolchainError(f"CC is {command!r}, which is not a command. {REMEDY}") from error
        options = next((position for position, word in enumerate(rest) if word.startswith("-")), len(rest))
        self.launch, self.own_flags = [self.program, *rest[:options]], rest[options:]  # as in "ccache gcc -g"
        native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
        self.target = [] if any(flag.startswith(("-march", "-mcpu")) for flag in self.own_flags) else [native]
        # The predefined macros name the compiler, its version and every feature of the CPU that it will use.
        macros = self.run(["-E", "-dM", "-x", "c", os.devnull])
        headers = b"".join(path.read_bytes() for path in sorted(NATIVE.iterdir()))
        self.identity = hashlib.sha256(f"{command}\n{macros}".encode() + headers).hexdigest()
        self.kernels: dict[str, int] = {}  # the address of each kernel that this process has loaded, by its text
        self._runtime: ctypes.CDLL | None = None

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

    def runtime(self) -> ctypes.CDLL:
        """The driver and the matmul core."""
        if self._runtime is None:
            source, flags = '#include "core.c"\n#include "driver.c"\n', ["-O2", "-ffp-contract=fast", "-fopenmp-simd"]
            try:
                self._runtime = self.library(source, [*flags, "-fopenmp"])
            except ToolchainError:
                self._runtime = self.library(source, flags)
                warnings.warn(f"{self.program} has no OpenMP, so Benday uses one thread. Install libomp.", stacklevel=1)
        return self._runtime

    def libraries(self, sources: Sequence[str]) -> list[ctypes.CDLL]:
        """Libraries of kernels, built in parallel with each other and with the runtime."""
        with ThreadPoolExecutor(usable_cores() + 1) as pool:
            runtime = pool.submit(self.runtime)
            built = list(pool.map(lambda source: self.library(source, ["-O2", *KERNEL_FLAGS]), sources))
            runtime.result()
        return built

    def library(self, source: str, flags: Sequence[str]) -> ctypes.CDLL:
        """An entry counts only if its digest matches, since loading a damaged library can crash the process."""
        key = hashlib.sha256(f"{self.identity}\n{COMMON_FLAGS}\n{flags}\n{source}".encode()).hexdigest()[:32]
        folder = cache_folder()
        path, digest = folder / f"{key}.so", folder / f"{key}.sha256"
        try:
            if not _is_whole(path, digest):
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                with FileLock(folder / f"{key}.lock"):
                    if not _is_whole(path, digest):
                        self._build(source, flags, path, digest)
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise ToolchainError(
                f"The build cache in {str(folder)!r} cannot be used: {error}. "
                "Set BENDAY_CACHE_DIR to a folder that can be written to and executed from."
            ) from error

    def _build(self, source: str, flags: Sequence[str], path: Path, digest: Path) -> None:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            text, built, summed = (Path(folder) / each.name for each in (path.with_suffix(".c"), path, digest))
            text.write_text(source)
            self.run([*COMMON_FLAGS, *flags, "-shared", "-I", str(NATIVE), str(text), "-o", str(built), "-lm"])
            summed.write_bytes(_digest(built))
            for finished in (text, built, summed):
                finished.replace(path.with_name(finished.name))


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_whole(path: Path, digest: Path) -> bool:
    return path.is_file() and digest.is_file() and digest.read_bytes() == _digest(path)


@cache
def _toolchain(command: str, search_path: str | None, folder: Path) -> Toolchain:
    """The last two arguments only key the cache: a change to either means another compiler or other libraries."""
    return Toolchain(command)


def current_toolchain() -> Toolchain:
    return _toolchain(os.environ.get("CC", "").strip() or "cc", os.environ.get("PATH"), cache_folder())
