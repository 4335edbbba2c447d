"""The package works away from the checkout, with nothing but its declared dependencies."""

import json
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
