"""External data that changes under a model is noticed, and ends no process."""

import os
import shutil
import subprocess
import sys

import onnx
import pytest

import benday as bd
from support.helpers import assert_same, normal, parse

BATCH = {"x": normal(4, 64), "labels": normal(4, 64, seed=1)}


def save(path, seed=0):
    text = "(float[n,64] x) => (float[n,64] y) { h = MatMul(x, w) y = MatMul(h, v) }"
    model = parse(text, w=normal(64, 64, seed=seed), v=normal(64, 64, seed=seed + 1))
    onnx.save(model, path.with_suffix(".onnx"), save_as_external_data=True, location=f"{path.name}.data")
    return path.with_suffix(".data")


@pytest.mark.parametrize("size", [None, 0], ids=["other weights", "emptied"])
def test_every_use_of_overwritten_weights_is_refused(size, tmp_path):
    data, other = save(tmp_path / "m"), save(tmp_path / "other", seed=5)
    model = bd.load(tmp_path / "m.onnx")
    runner, frozen, copied = (
        bd.Runner(model),
        bd.Trainer(model, bd.MSE("y"), frozen="w"),
        bd.Trainer(model, bd.MSE("y")),
    )
    before = copied.evaluate(BATCH)
    runner.run({"x": BATCH["x"]}), frozen.step(BATCH)
    data.write_bytes(other.read_bytes()[:size])
    uses = [
        lambda: runner.run({"x": BATCH["x"]}),
        lambda: frozen.step(BATCH),
        lambda: frozen.export(tmp_path / "out"),
        lambda: frozen.save(tmp_path / "out"),
        lambda: model.save(tmp_path / "out"),
        lambda: bd.Runner(model),
    ]
    for use in uses:
        with pytest.raises(bd.ModelError, match=r"m\.data.* overwritten"):
            use()
    assert not (tmp_path / "out").exists()
    assert_same(copied.evaluate(BATCH), before)


@pytest.mark.parametrize("name", ["m.data", "moved.data"])
def test_a_write_is_noticed_under_any_name_and_with_the_old_time(name, tmp_path):
    data, other = save(tmp_path / "m"), save(tmp_path / "other", seed=5)
    runner, status = bd.Runner(bd.load(tmp_path / "m.onnx")), data.stat()
    data.rename(tmp_path / name).write_bytes(other.read_bytes())
    os.utime(tmp_path / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(bd.ModelError, match="overwritten"):
        runner.run({"x": BATCH["x"]})


def test_a_file_that_is_replaced_or_removed_lives_on(tmp_path):
    data, other = save(tmp_path / "m"), save(tmp_path / "other", seed=5)
    runner = bd.Runner(bd.load(tmp_path / "m.onnx"))
    before = runner.run({"x": BATCH["x"]})
    other.replace(data)
    assert_same(runner.run({"x": BATCH["x"]}), before)
    shutil.rmtree(tmp_path)
    assert_same(runner.run({"x": BATCH["x"]}), before)


CUT_DURING_A_CALL = """
import os, numpy as np, benday as bd
from benday.backends.cpu.executable import CpuExecutable
runner, run = bd.Runner(bd.load("m.onnx"), threads=2), CpuExecutable.run
CpuExecutable.run = lambda *given: os.truncate("m.data", 0) or run(*given)
try:
    runner.run({"x": np.ones((4096, 64), "f")})
except bd.ModelError as error:
    print(error)
"""


def test_a_file_that_is_cut_during_a_call_is_an_error(tmp_path):
    save(tmp_path / "m")
    done = subprocess.run([sys.executable, "-c", CUT_DURING_A_CALL], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "overwritten" in done.stdout) == (0, True), done.stderr
