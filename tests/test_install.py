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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_after_installing(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", requirement)
    installed = {each["name"].lower() for each in json.loads(run(programs / "pip", "list", "--format", "json"))}
    assert not installed & {"torch", "onnxruntime"}
    assert json.loads(run(programs / "benday", "demo", "--json", cwd=tmp_path))["validation"]["accuracy"] >= 0.97
    if source == "wheel":
        check_the_compiler_extra(programs, requirement, tmp_path)


def check_the_compiler_extra(programs, wheel, folder):
    def demo():
        alone = {name: each for name, each in os.environ.items() if name != "CC"} | {"PATH": str(programs)}
        return subprocess.run(["benday", "demo", "--json"], cwd=folder, env=alone, capture_output=True, text=True)

    assert (done := demo()).returncode == 2 and "benday[compiler]" in done.stderr
    run(programs / "pip", "install", f"{wheel}[compiler]")
    assert "zig" in (done := demo()).stderr
    assert json.loads(done.stdout)["validation"]["accuracy"] >= 0.97
    run(programs / "benday", "export-c", "digits.onnx", "--shape", "images=4x1x8x8", "-o", "exported", cwd=folder)
