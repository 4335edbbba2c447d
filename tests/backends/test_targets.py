"""The kernel tests again, under other compilers and for other targets."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.base.system import bfloat16_method
from benday.cli.demo import small_network
from support import TESTS
from support.export_cases import LOSS, tokens
from support.exported import Exported
from support.helpers import assert_same, normal

X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="an x86-64 target")
KERNEL_TESTS = [
    "ops/test_attention.py::test_value_and_gradient",
    "backends/test_products.py",
    "backends/test_rounded_products.py::test_matrix_products",
    "backends/test_rounded_products.py::test_convolutions",
    "backends/test_rounded_products.py::test_attention_rounds_and_stays_near_float32",
    "backends/test_int16_products.py",
    "backends/test_scalar_functions.py",
    "training/test_precision.py::test_conversions_match_numpy_bit_for_bit",
    "training/test_precision.py::test_the_largest_masks_stay_finite",
    "training/test_precision.py::test_gradients_are_near_those_of_float32_whatever_the_patterns",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler",
    [
        "clang",
        pytest.param(f"{sys.executable} -m ziglang cc", id="zig"),
        "gcc -fsanitize=address",
        pytest.param("gcc -march=x86-64", marks=X86),
    ],
)
def test_kernels(compiler, tmp_path, pytestconfig):
    """The inner run has the same cache, so it plans little, and builds each distinct kernel once for its compiler."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")} | {"CC": compiler}
    if "sanitize" in compiler:
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        library = subprocess.check_output(["gcc", "-print-file-name=libstdc++.so.6"], text=True).strip()
        environment["CC"] = f"env LD_PRELOAD= {compiler}"
        environment |= {"LD_PRELOAD": f"{runtime} {library}", "ASAN_OPTIONS": "detect_leaks=0"}
    chosen = [TESTS / name for name in KERNEL_TESTS]
    if "zig" not in compiler:  # it is a clang
        chosen.append(TESTS / "ops/test_ops.py::test_ops")
    line = [sys.executable, "-m", "pytest", "-qx", f"--basetemp={tmp_path}", *chosen]
    if pytestconfig.getoption("--sample") > 1:
        line += ["-m", "not slow"]
    done = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


STEPS = {
    "transformer": (small_bert, tokens(0)),
    "convolutions": (lambda: small_network(0), {"images": normal(7, 1, 8, 8), "labels": np.arange(7)}),
}
FLAGS = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
HAS_AVX512 = "avx512vl" in FLAGS
TARGETS = {
    "NEON": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]),
    "BFMMLA": (["aarch64-linux-gnu-gcc", "-static", "-march=armv8.6-a"], ["qemu-aarch64", "-cpu", "max"]),
    "AVX512-BF16": (["gcc", "-march=cooperlake"], [] if bfloat16_method() == "x86 dots" else None),
    "AMX": (["gcc", "-march=sapphirerapids"], [] if "amx_bf16" in FLAGS else None),
    "AVX-512": (["gcc", "-march=skylake-avx512"], [] if HAS_AVX512 else None),
    "the AVX-512 tile on this processor": (["gcc", "-D__AVX512F__"], []),
}


@X86
@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_on_another_target(step, precision, target, tmp_path):
    (make, batch), (compiler, launcher) = STEPS[step], TARGETS[target]
    here, there = (bd.Trainer(make(), LOSS, bd.SGD(lr=1), precision=precision, threads=2) for _ in range(2))
    there.export_c(tmp_path, batch)
    program = Exported(tmp_path, " ".join(compiler), launcher or (), options=["NATIVE_FLAGS=", "OPENMP=1"])
    if launcher is None:
        pytest.skip("it compiles, but this processor cannot run it")
    program.losses([batch], [1])
    there.restore(program.saved())
    here.step(batch)
    assert there.step_count == 1
    assert_same(there.parameters, here.parameters, atol=1e-5 if precision == "float32" else 2e-3)
