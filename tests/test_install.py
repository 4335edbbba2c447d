"""The package works away from the checkout, with nothing but its declared dependencies."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT


def run(*line, cwd=None):
    done = subprocess.run(list(map(str, line)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(programs, *arguments):
    run(programs / "pip", "install", "--no-compile", *arguments)


def assert_demo_learns(programs, folder):
    assert json.loads(run(programs / "benday", "demo", "--json", cwd=folder))["validation"]["accuracy"] >= 0.97


@pytest.mark.slow
def test_the_demo_runs_after_installing_from_git_and_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    install(programs, f"git+{ROOT.as_uri()}")
    installed = {package["name"].lower() for package in json.loads(run(programs / "pip", "list", "--format", "json"))}
    assert not installed & {"torch", "onnxruntime"}
    assert_demo_learns(programs, tmp_path)

    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    wheel = next(tmp_path.glob("*.whl"))
    install(programs, "--force-reinstall", "--no-deps", wheel)
    assert_demo_learns(programs, tmp_path)
    check_the_compiler_extra(programs, wheel, tmp_path)


def check_the_compiler_extra(programs, wheel, folder):
    def demo():
        alone = {name: each for name, each in os.environ.items() if name != "CC"}
        alone |= {"PATH": str(programs), "BENDAY_CACHE_DIR": str(folder / "cache")}
        return subprocess.run(["benday", "demo", "--json"], cwd=folder, env=alone, capture_output=True, text=True)

    assert (done := demo()).returncode == 2 and "benday[compiler]" in done.stderr
    install(programs, f"{wheel}[compiler]")
    assert "zig" in (done := demo()).stderr
    assert json.loads(done.stdout)["validation"]["accuracy"] >= 0.97
    run(programs / "benday", "export-c", "digits.onnx", "--shape", "images=4x1x8x8", "-o", "exported", cwd=folder)
