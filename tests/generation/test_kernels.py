"""The integer products and the attention of generation, on each instruction set, and inside a compiled graph."""

import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.api.selection import checked_patterns
from benday.backends.cpu.compilers import SEMANTIC_FLAGS
from benday.backends.cpu.loader import kernel_flags
from benday.backends.cpu.toolchain import NATIVE
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.step_specs import step_spec_for, store_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.runtime.machine import Machine
from benday.training.step_spec import EntryPoint
from support import SUPPORT
from support.helpers import normal

IS_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"
#: The compiler's command, and the flag of /proc/cpuinfo without which the program is only built.
TARGETS = {
    "AVX-512 with VNNI": ("gcc -march=cascadelake", "avx512_vnni"),
    "AVX-512": ("clang -march=skylake-avx512", "avx512vl"),
    "AVX-VNNI": ("clang -march=alderlake", "avx_vnni"),
    "AVX2": ("gcc -march=haswell", "avx2"),
    "plain": ("gcc -march=x86-64 -fsanitize=address -O0", "sse2"),
    "NEON": ("aarch64-linux-gnu-gcc -static", None),
    "NEON with dot products": ("aarch64-linux-gnu-gcc -static -march=armv8.2-a+dotprod", None),
}


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.skipif(not IS_X86_LINUX, reason="it needs the cross-compiler and the emulator")
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_give_plain_sums(target, tmp_path):
    command, feature = TARGETS[target]
    compiler, *own_flags = command.split()
    flags = [*SEMANTIC_FLAGS, *kernel_flags(["__clang__"] if compiler == "clang" else []), *own_flags]
    program = tmp_path / "program"
    subprocess.run([compiler, *flags, "-I", NATIVE, SUPPORT / "generation_kernels.c", "-o", program, "-lm"], check=True)
    if feature and feature not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("it compiles, but this processor cannot run it")
    line = [program] if feature else ["qemu-aarch64", "-cpu", "max", program]
    done = subprocess.run(line, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}, capture_output=True, text=True)
    assert done.stdout.startswith("0 failures"), done.stdout + done.stderr[-2000:]


def rounded_to_int8(x):
    groups = x.reshape(-1, 32).astype(float)
    scales = np.abs(groups).max(1, keepdims=True) / 127
    return (np.rint(groups / scales) * scales).reshape(x.shape)


def test_a_product_rounds_its_rows_alike_on_any_threads():
    """It has several blocks of rows along two axes, a last panel that is not full, and an epilogue."""
    layer = bd.nn.Sequential(bd.nn.Linear(96, 75))
    model = bd.quantize(bd.trace(layer, {"input": (np.float32, [2, 35, 96])}), bits=4)
    x, (output,) = normal(2, 35, 96), model.outputs
    expected = bd.Runner(model).run({"input": rounded_to_int8(x).astype(np.float32)})[output]
    results = []
    for threads in (1, 3):
        step_spec, backend = step_spec_for(model), Machine(threads=threads).backend(has_gemv=True)
        backend = replace(backend, target=replace(backend.target, rounds_activations=True))
        compiler = Compiler(step_spec, checked_patterns(None), backend)
        engine = Engine(InputValidator(model), compiler, store_for(step_spec, model, backend))
        results.append(engine.run(EntryPoint("run", (output,)), {"input": x})[output])
    np.testing.assert_allclose(results[0], expected, atol=2e-5)
    np.testing.assert_array_equal(*results)
    assert np.abs(bd.Runner(model).run({"input": x})[output] - expected).max() > 1e-3  # nothing else rounds
