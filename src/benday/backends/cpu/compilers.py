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
        is_x86 = machine.lower() in ("x86_64", "amd64")
        if system != "darwin":
            return ["-march=native" if is_x86 else "-mcpu=native"]
        # A compiler may not know a chip that is newer than the M1, and its NEON is the same.
        if not self.is_zig:
            return ["-march=native" if is_x86 else "-mcpu=apple-m1"]
        # With a target, zig links against its own libraries, and not against an installed SDK that it may not know.
        if is_x86:
            return ["-target", "x86_64-macos", "-march=native"]
        return ["-target", "aarch64-macos", "-mcpu=apple_m1"]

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


def find_compilers(given: str) -> list[Command]:
    """Return the compiler that `given`, the value of CC, names, or else those that are installed, the best first.

    Without CC, zig comes first except on Linux: a Mac's `cc` may only offer to install Xcode.
    """
    if not given:
        found = [_installed(), _zig()] if sys.platform == "linux" else [_zig(), _installed()]
        if not any(found):
            raise ToolchainError(f"Benday needs a C compiler, and there is none. {REMEDY}")
        return [command for command in found if command]
    try:
        program, *rest = words_of(given)
    except ValueError as error:
        raise ToolchainError(f"CC is {given!r}, which is not a command. {REMEDY}") from error
    module_words = 2 if rest[:1] == ["-m"] else 0  # as in "python -m ziglang cc"
    options = next((at for at, word in enumerate(rest) if at >= module_words and word.startswith("-")), len(rest))
    return [Command((program, *rest[:options]), tuple(rest[options:]))]
