"""From kernels' sources to functions on a card. Each is compiled once, and then found in the build cache."""

import os
import re
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from benday.backends.cache import current_cache, digest_of
from benday.backends.cuda.driver import Card, from_nvidia, missing_extra
from benday.backends.cuda.writer import KERNEL_NAME
from benday.base.errors import CompilerBugError, ToolchainError

NATIVE = Path(str(files("benday.backends.cuda") / "native"))
#: Contraction is off, so that a value never depends on what was fused with it.
FLAGS = ("--std=c++17", "--fmad=false", "--diag-suppress=177,186,514,550")
INVALID_OPTION, COMPILATION_FAILED = 5, 6
#: What the oldest cards give a block that asks for it.
MOST_SHARED_BYTES = 64 << 10


def whole_text(source: str) -> str:
    """Return the source with each of our headers pasted in where it is first included."""
    seen: set[str] = set()

    def included(match: re.Match[str]) -> str:
        is_new = match[1] not in seen
        seen.add(match[1])
        return expanded(_header(match[1])) if is_new else ""

    def expanded(text: str) -> str:
        return re.sub(r'(?m)^#include "(.+)"$', included, text)

    return expanded(source)


@cache
def _header(name: str) -> str:
    return (NATIVE / name).read_text(encoding="utf-8")


def _call(name: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(from_nvidia("bindings.nvrtc"), name)(*arguments)
    except RuntimeError as error:
        raise missing_extra(error) from error
    if status and status not in (INVALID_OPTION, COMPILATION_FAILED):
        raise ToolchainError(f"NVRTC answered {name} with {status.name}. Install benday[cuda] again.")
    return status if not results else results[0] if len(results) == 1 else results


def version() -> tuple[int, int]:
    """Return NVRTC's version. If PyTorch has been imported first, the one that it brings is loaded already."""
    major, minor = _call("nvrtcVersion")
    return major, minor


@cache
def include_folders() -> list[str]:
    finder = from_nvidia("pathfinder")
    runtime = finder.find_nvidia_header_directory("cudart")
    if not runtime:
        raise missing_extra(FileNotFoundError("CUDA's headers are not there"))
    if Path(runtime, "crt", "mma.h").exists():
        return [runtime]
    # Its wheel may have been installed in another folder of the search path. If not, a CUDA toolkit has it.
    beside = [header.parents[1] for folder in sys.path for header in Path(folder).glob("nvidia/cu13/include/crt/mma.h")]
    return [runtime, *map(str, beside[:1] or filter(None, [finder.find_nvidia_header_directory("nvcc")]))]


@cache
def architecture_for(card: int) -> str:
    """Return the architecture to compile for. A card that is newer than NVRTC gets PTX, which the driver finishes."""
    known = _call("nvrtcGetSupportedArchs")
    return f"sm_{card}" if card in known else f"compute_{max(number for number in known if number < card)}"


def compile_text(text: str, architecture: str, more_flags: Sequence[str] = ()) -> tuple[bytes, str]:
    """Compile CUDA C++, and return the code and the compiler's log."""
    flags = [
        f"--gpu-architecture={architecture}",
        *FLAGS,
        *(["--no-cache"] if version() >= (13, 0) else []),  # we have our own, and older ones have none
        *more_flags,
        *(f"-I{folder}" for folder in include_folders()),
    ]
    program = _call("nvrtcCreateProgram", text.encode(), b"kernel.cu", 0, [], [])

    def fetched(part: str) -> bytes:
        content = bytes(_call(f"nvrtcGet{part}Size", program))
        _call(f"nvrtcGet{part}", program, content)  # the bindings write into the bytes
        return content

    try:
        has_failed = _call("nvrtcCompileProgram", program, len(flags), list(map(os.fsencode, flags)))
        log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if has_failed and "cannot open source file" in log:
            raise missing_extra(FileNotFoundError(log))
        if has_failed:
            major, minor = version()
            raise CompilerBugError(
                f"NVRTC {major}.{minor} refused a kernel for {architecture}. Please report this:\n{log[:2000]}"
            )
        return fetched("CUBIN" if architecture.startswith("sm_") else "PTX"), log
    finally:
        _call("nvrtcDestroyProgram", program)


def code_of(source: str, architecture: str) -> bytes:
    text, cache = whole_text(source), current_cache()
    name = f"{digest_of(text, architecture, *FLAGS, str(version()))}.cubin"
    if (code := cache.read(name)) is None:
        code, _ = compile_text(text, architecture)
        with suppress(OSError):  # a cache that cannot be written only costs time
            cache.write(name, code)
    return code


class Functions:
    """The kernels that are loaded on one card, by their source. They stay loaded."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self.loaded: dict[str, Any] = {}

    def load(self, sources: Collection[str], threads: int) -> None:
        """Compile and load the sources that are not loaded yet. The card must be current."""
        missing = sorted(set(sources) - self.loaded.keys(), key=len, reverse=True)
        card, architecture = self._card, architecture_for(self._card.architecture)
        shared_limit = card.driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        pool = ThreadPoolExecutor(threads)
        try:
            for source, code in zip(missing, pool.map(code_of, missing, [architecture] * len(missing)), strict=True):
                function = card.call("cuModuleGetFunction", card.call("cuModuleLoadData", code), KERNEL_NAME.encode())
                card.call("cuFuncSetAttribute", function, shared_limit, MOST_SHARED_BYTES)
                self.loaded[source] = function
        finally:
            pool.shutdown(cancel_futures=True)


functions_of = cache(Functions)
