"""Builds the doubles, and puts them in the place of NVIDIA's libraries for the rest of this process."""

import ctypes
import os
import re
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

from cuda import pathfinder

from benday.api import trainer
from benday.backends.cache import current_cache, digest_of
from benday.backends.cuda import nvrtc
from benday.backends.cuda.writer import KERNEL_NAME
from benday.runtime.machine import Machine

HERE = Path(__file__).parent
#: Set by `make test-gpu`, under which the same tests run on the real thing.
HAS_CARD = bool(os.environ.get("BENDAY_TEST_CARD"))
KERNEL_FLAGS = [
    *(
        "-O1",
        "-march=native",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-w",
        "-nostdlib",
        "-fno-exceptions",
    ),
    *("-fsanitize=alignment,bounds,signed-integer-overflow", "-fsanitize-undefined-trap-on-error", "-Wl,-Bsymbolic"),
    *("-include", HERE / "device/host.h", "-I", HERE / "device"),
]
compile_with_nvrtc = nvrtc.compile_text


class State(ctypes.Structure):
    """`struct state` of double.h: its settings, and then what it has seen."""

    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            *("version", "cards", "architecture", "memory_bytes", "is_reversed", "has_no_algorithms"),
            *("fault", "used_bytes", "cards_used", "captures", "graph_launches", "launches", "matmuls", "waits"),
            "overlapped_copies",
        )
    ]


@cache
def cache_folder():
    """It lies beside the first build cache, since a test may clear that."""
    folder = Path(os.environ.setdefault("BENDAY_TEST_DOUBLES", f"{current_cache().folder}-doubles"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _own_digest():
    return digest_of(*map(Path.read_bytes, sorted([*HERE.rglob("*.h"), *HERE.glob("*.cpp")])))


def _built(arguments, text=""):
    path = cache_folder() / f"{digest_of(_own_digest(), text, *map(str, arguments))}.so"
    if not path.exists():
        own = path.with_suffix(f".{os.urandom(8).hex()}")
        line = ["g++", "-std=c++17", "-shared", "-fPIC", "-o", own, *arguments]
        done = subprocess.run(line, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
        own.replace(path)
    return path


def joined(texts):
    """Makes one file of several kernels, since starting a compiler takes longer than a small kernel does.

    `texts` maps a prefix for each kernel's name to its text. Each lies in its own namespace, so it must still be whole.
    """
    system_header = re.compile(r"^#include <.*>$", re.MULTILINE)
    parts = sorted({line for text in texts.values() for line in system_header.findall(text)})
    for prefix, text in texts.items():
        body = system_header.sub("", text).replace(KERNEL_NAME, prefix + KERNEL_NAME)
        parts.append(f"namespace {prefix} {{\n{body}\n}}")
    return "\n".join(parts)


def _image_path(text, architecture):
    return cache_folder() / f"k{digest_of(_own_digest(), text, architecture, *map(str, KERNEL_FLAGS))}"


def _build_for_host(texts, architecture):
    """Builds those that are new into one library, and writes for each the image that driver.cpp loads."""
    paths = {_image_path(text, architecture): text for text in texts}
    missing = {path.name: f"{text}\nEMULATED_ENTRY({KERNEL_NAME})" for path, text in paths.items() if not path.exists()}
    if not missing:
        return
    whole = f"#define __CUDA_ARCH__ {architecture.partition('_')[2]}0\n{joined(missing)}\n"
    library = _built([*KERNEL_FLAGS, "-xc++", "-", "-lgcc"], whole)
    for prefix in missing:
        unfinished = cache_folder() / os.urandom(8).hex()
        unfinished.write_bytes(bytes(library) + f"\0{prefix}\0".encode())
        unfinished.replace(cache_folder() / prefix)


def compile_for_host(text, architecture):
    _build_for_host([text], architecture)
    return _image_path(text, architecture).read_bytes(), ""


def _load_in_one_build(functions, sources, threads, load=nvrtc.Functions.load):
    texts = map(nvrtc.whole_text, sorted(set(sources) - functions.loaded.keys()))
    _build_for_host(texts, nvrtc.architecture_for(functions._card.architecture))
    load(functions, sources, threads)


@cache
def install():
    """Returns its state, or None if there is a card."""
    if HAS_CARD:
        return None
    folders = [*nvrtc.include_folders(), pathfinder.find_nvidia_header_directory("cublas")]
    flags = ["-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", *(f"-I{each}" for each in folders)]
    driver = _built([*flags, "-Wl,-soname,libcuda.so.1", HERE / "driver.cpp", HERE / "threads.cpp"])
    library = ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)
    ctypes.CDLL(_built([*flags, "-Wl,-soname,libcublasLt.so.13", HERE / "cublas.cpp"]))
    nvrtc.compile_text, nvrtc.Functions.load = compile_for_host, _load_in_one_build
    trainer.require_right_results = lambda card: None  # it is slow in emulation, and has tests of its own
    return State.in_dll(library, "emulated")


def use_for_all_models():
    install()
    backend = Machine.backend
    Machine.backend = lambda self, *rest, **named: backend(replace(self, device="cuda"), *rest, **named)
