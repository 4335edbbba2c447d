"""The kernel tests again, under other compilers and for other targets."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="an x86-64 target")


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["clang", "gcc -fsanitize=address", pytest.param("gcc -march=x86-64", marks=X86)])
def test_kernels(compiler, tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")} | {"CC": compiler}
    if "sanitize" in compiler:
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        library = subprocess.check_output(["gcc", "-print-file-name=libstdc++.so.6"], text=True).strip()
        environment |= {"LD_PRELOAD": f"{runtime} {library}", "ASAN_OPTIONS": "detect_leaks=0"}
    chosen = [TESTS / name for name in ("test_ops.py", "test_scalar_functions.py", "test_precision.py")]
    line = [sys.executable, "-m", "pytest", "-qx", f"--basetemp={tmp_path}", "-k", "not empty", *chosen]
    done = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
