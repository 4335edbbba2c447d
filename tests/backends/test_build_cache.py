import os
import subprocess
import sys

import pytest

import benday as bd
from support.helpers import labelled, parse, perceptron

SCRIPT = """
import numpy as np, benday as bd
b = bd.Builder()
print(bd.Runner(b.build(b.op.Mul(b.input("x", np.float32, [2]), 3, name="y"))).run({"x": [1, 2]})["y"])
"""


def run_together(count, folder):
    environment = os.environ | {"BENDAY_CACHE_DIR": str(folder)}
    line = [sys.executable, "-c", SCRIPT]
    processes = [subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    assert [process.communicate(timeout=300)[0] for process in processes] == ["[3. 6.]\n"] * count


def test_processes_share_a_cache_and_mend_damaged_entries(tmp_path):
    run_together(3, tmp_path)
    libraries = sorted(tmp_path.glob("*.so"))
    built = [path.stat().st_mtime_ns for path in libraries]
    assert len(libraries) == 2
    run_together(1, tmp_path)
    assert [path.stat().st_mtime_ns for path in libraries] == built

    libraries[0].write_bytes(libraries[0].read_bytes()[:5000])
    content = libraries[1].read_bytes()
    libraries[1].write_bytes(content[:4096] + bytes(len(content) - 4096))
    run_together(2, tmp_path)


def test_an_unusable_cache_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(bd.ToolchainError, match="BENDAY_CACHE_DIR"):
        bd.Runner(perceptron()).run(labelled())


def test_no_text_from_a_model_reaches_the_c_source(tmp_path, monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path))
    name = '*/ marker {0} "\n#error'
    proto = parse("(float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    proto.graph.node[0].name = proto.graph.node[0].input[1] = proto.graph.input[1].name = name
    assert bd.Runner(bd.load(proto)).run({"x": [4, 5, 6], name: [1]})["y"] == 5
    sources = [path.read_text() for path in tmp_path.glob("*.c")]
    assert sources
    assert not any("marker" in source for source in sources)
