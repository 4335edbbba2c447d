"""Which C compiler builds the kernels, and its flags for each system and processor."""

import importlib.util
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benday.base.errors import ToolchainError
from benday.base.platforms import words_of

REMEDY = (
    "Get one with pip install 'benday[compiler]' (in a clone: pip install '.[compiler]'), install gcc or clang, "
    "or set CC to a C compiler."
)
#: No -ffast-math: NaN and infinity mean something here. These only drop errno and traps, which nothing reads.
#: OpenMP's `simd` is a promise about a loop, and needs no library.
SEMANTIC_FLAGS = ("-fopenmp-simd", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math")


@dataclass(frozen=True)
class Command:
    """The command line that starts a C compiler, and the flags that suit it."""

    launch: tuple[str, ...]  # as in "ccache gcc"
    own_flags: tuple[str, ...] = ()  # the user's, which come after ours

    @property
    def is_zig(self) -> bool:
        return any(Path(word).stem in ("zig", "ziglang", "python-zig") for word in self.launch)

    def processor_flags(self, system: str = sys.platform, machine: str = platform.machine()) -> list[str]:
        """Return the flags that target this machine's processor, unless the user's flags choose another."""
        if any(flag.startswith(("-march", "-mcpu", "-target", "--target")) for flag in self.own_flags):
            return []
        if machine.lower() in ("x86_64", "amd64"):
            return ["-march=native"]
        if system == "darwin":  # a compiler may not know a newer chip, and its NEON is the same
            return ["-mcpu=apple_m1" if self.is_zig else "-mcpu=apple-m1"]
        return ["-mcpu=native"]

    def library_flags(self, system: str = sys.platform) -> list[str]:
        own = [] if system == "win32" else ["-fPIC", "-pthread"]
        quick = "-s" if self.is_zig else "-pipe"  # zig would add debugging information
        return ["-std=gnu11", *SEMANTIC_FLAGS, *own, quick, "-shared"]


def _zig() -> Command | None:
    package = importlib.util.find_spec("ziglang")
    program = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    return Command((program, "cc")) if program else None


def _installed() -> Command | None:
    return next((Command((name,)) for name in ("cc", "gcc", "clang") if shutil.which(name)), None)


def find_compiler(given: str) -> Command:
    """Return the compiler that `given`, the value of CC, names, or else one that is installed.

    Without CC, zig comes first except on Linux: a Mac's `cc` may only offer to install Xcode.
    """
    if not given:
        found = (_installed() or _zig()) if sys.platform == "linux" else (_zig() or _installed())
        if not found:
            raise ToolchainError(f"Benday needs a C compiler, and there is none. {REMEDY}")
        return found
    try:
        program, *rest = words_of(given)
    except ValueError as error:
        raise ToolchainError(f"CC is {given!r}, which is not a command. {REMEDY}") from error
    module_words = 2 if rest[:1] == ["-m"] else 0  # as in "python -m ziglang cc"
    options = next((at for at, word in enumerate(rest) if at >= module_words and word.startswith("-")), len(rest))
    return Command((program, *rest[:options]), tuple(rest[options:]))
