"""Finding a compiler, and building for the systems that these tests do not run on."""

import ctypes
import os
import shutil
import sys

import pytest
from small_bert import small_bert

import benday as bd
from benday.backends.cache import current_cache
from benday.backends.codegen.c_source import function_source
from benday.backends.cpu import compilers
from benday.backends.cpu.compilers import Command, find_compilers
from benday.backends.cpu.headers import prelude_for
from benday.backends.cpu.loader import CORE_SOURCES, RUNTIME_FLAGS, RUNTIME_SOURCE, kernel_flags
from benday.backends.cpu.toolchain import NATIVE, Library, working_toolchain
from benday.ir.types import BFLOAT16
from support.export_cases import CASES, LOSS, assert_learns_as_in_python, tokens
from support.exported import run
from support.helpers import normal, perceptron

ZIG = f"{sys.executable} -m ziglang"
#: zig's name for each, Python's, and a library's first bytes, which say its format and for Mach-O its processor.
SYSTEMS = {
    "x86_64-windows-gnu": ("win32", "AMD64", b"MZ"),
    "x86_64-macos": ("darwin", "x86_64", bytes.fromhex("cffaedfe07000001")),
    "aarch64-macos": ("darwin", "arm64", bytes.fromhex("cffaedfe0c000001")),
}


def find_compiler(given):
    return find_compilers(given)[0]


@pytest.mark.parametrize(
    ("system", "installed", "has_zig", "chosen"),
    [
        ("linux", ["cc", "clang"], True, "cc"),
        ("linux", ["clang"], True, "clang"),
        ("linux", [], True, "zig"),
        ("darwin", ["cc"], True, "zig"),
        ("win32", ["gcc"], False, "gcc"),
    ],
)
def test_the_choice_of_compiler(system, installed, has_zig, chosen, monkeypatch):
    monkeypatch.setattr(compilers.sys, "platform", system)
    monkeypatch.setattr(shutil, "which", installed.__contains__)
    monkeypatch.setattr(compilers, "_zig", lambda: Command(("zig", "cc")) if has_zig else None)
    assert find_compiler("").launch[0] == chosen
    assert find_compiler("ccache tcc -g") == Command(("ccache", "tcc"), ("-g",))


def test_with_no_compiler_the_error_names_the_extra(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(bd.ToolchainError, match=r"there is none.*benday\[compiler\]"):
        find_compiler("")


def test_a_compiler_that_cannot_run_gives_way_to_the_next_unless_it_was_named(monkeypatch):
    monkeypatch.setattr(compilers.sys, "platform", "darwin")
    monkeypatch.setattr(compilers, "_zig", lambda: Command((sys.executable, "-c", "raise SystemExit(6)")))
    assert working_toolchain("", current_cache()).command == compilers._installed()
    with pytest.raises(bd.ToolchainError, match="'absent' cannot be run"):
        working_toolchain("absent", current_cache())


def test_a_library_that_windows_blocks_is_explained(monkeypatch, tmp_path):
    def blocked(path):
        error = OSError("An Application Control policy has blocked this file")
        error.winerror = 4551
        raise error

    monkeypatch.setattr(ctypes, "CDLL", blocked)
    with pytest.raises(bd.ToolchainError, match="Smart App Control"):
        Library(tmp_path / "kernels.so")


def test_zig_may_be_named_as_a_module():
    assert find_compiler("python -m ziglang cc -g") == Command(("python", "-m", "ziglang", "cc"), ("-g",))
    assert find_compiler("python -m ziglang cc").is_zig and not find_compiler("gcc").is_zig


@pytest.mark.slow
@pytest.mark.parametrize("target", SYSTEMS)
def test_the_runtime_and_kernels_build(target, tmp_path, pytestconfig, monkeypatch):
    """A sampled run stops before linking, for which zig would first spend minutes on that system's C library."""
    links = pytestconfig.getoption("--sample") == 1
    (system, machine, first_bytes), zig = SYSTEMS[target], find_compiler(f"{ZIG} cc")
    monkeypatch.setenv("BENDAY_BLAS", "Accelerate")
    sources = bd.Trainer(small_bert(), LOSS).plan(tokens(0))._executable.sources
    sources += bd.Runner(perceptron(hidden=512, classes=512)).plan({"x": normal(512, 5)})._executable.sources
    assert any("multiply_by_blas" in source for source in sources)
    kernels = prelude_for(sources) + "".join(
        function_source(f"kernel_{number}", each) for number, each in enumerate(sources)
    )
    libraries = {
        "benday_run benday_pool benday_watch_mapped": (RUNTIME_SOURCE, RUNTIME_FLAGS),
        "benday_core_bf16": (CORE_SOURCES[BFLOAT16], RUNTIME_FLAGS),
        f"kernel_0 kernel_{len(sources) - 1}": (kernels, kernel_flags(["__clang__"])),
    }
    crossing = ["-target", target] if system == "win32" else []  # on macOS, the product names the target itself
    line = [*zig.launch, *crossing, *zig.processor_flags(system, machine), *zig.library_flags(system)]
    line.remove("-shared")
    for symbols, (source, flags) in libraries.items():
        (tmp_path / "kernels.c").write_text(source)
        ending = ["-shared", "-o", "built.so", "-lm"] if links else ["-c", "-o", "built.o"]
        run(*line, *flags, "-Werror=implicit", "-I", NATIVE, "kernels.c", *ending, cwd=tmp_path)
        content = (tmp_path / ending[2]).read_bytes()
        assert content.startswith(first_bytes) or not links
        assert all(each.encode() in content for each in symbols.split())


@pytest.mark.slow
def test_apple_silicon_gets_the_neon_tile():
    zig = find_compiler(f"{ZIG} cc")
    line = [*zig.launch, *zig.processor_flags("darwin", "arm64"), "-E", "-dM"]
    macros = run(*line, NATIVE / "matmul.h").decode()
    assert "#define TILE_ROWS 6" in macros and "#define TILE_VECTORS 4" in macros and "__ARM_FEATURE_FMA" in macros


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("wine"), reason="Wine is not installed")
@pytest.mark.parametrize("case", CASES)
def test_an_export_trains_under_wine(case, tmp_path):
    model, batch_of = CASES[case]
    building = {"compiler": f"{ZIG} cc -target x86_64-windows-gnu", "options": [f"AR={ZIG} ar"], "program": "main.exe"}
    assert_learns_as_in_python(
        lambda: bd.Trainer(model(), LOSS, bd.AdamW(lr=3e-3)), batch_of, tmp_path, launcher=["wine"], **building
    )
