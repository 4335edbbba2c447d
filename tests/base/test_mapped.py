"""External data that changes under a model is noticed, and ends no process."""

import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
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


def model_file(path, seed=0):
    """Write a model with two weights and a constant, all in one file."""
    b = bd.Builder()
    h = b.input("x", np.float32, ["n", 64]) @ b.parameter("w", normal(64, 64, seed=seed))
    y = b.op.Add(h @ b.parameter("v", normal(64, 64, seed=seed + 1)), normal(64, seed=seed), name="y")
    b.build(y).save(path)
    return path


@pytest.fixture
def small_files_are_mapped(monkeypatch):
    monkeypatch.setattr("benday.formats.onnx.reading.SMALLEST_MAPPED_MODEL", 1)


@pytest.mark.usefixtures("small_files_are_mapped")
def test_a_trainer_outlives_the_model_file_that_it_was_loaded_from(tmp_path):
    path = model_file(tmp_path / "m.onnx")
    model, in_memory = bd.load(path), bd.load(path.read_bytes())
    trainer, expected = (bd.Trainer(each, bd.MSE("y"), frozen="w") for each in (model, in_memory))
    runner = bd.Runner(model)
    path.write_bytes(model_file(tmp_path / "other.onnx", seed=5).read_bytes())
    assert_same(runner.run({"x": BATCH["x"]}), bd.Runner(in_memory).run({"x": BATCH["x"]}))
    assert_same(trainer.step(BATCH), expected.step(BATCH))
    trainer.export(tmp_path / "found.onnx"), expected.export(tmp_path / "expected.onnx")
    assert (tmp_path / "found.onnx").read_bytes() == (tmp_path / "expected.onnx").read_bytes()
    for use in (bd.Runner, lambda model: model.save(tmp_path / "out.onnx")):
        with pytest.raises(bd.ModelError, match=r"m\.onnx.* overwritten"):
            use(model)


@pytest.mark.usefixtures("small_files_are_mapped")
def test_a_model_and_its_runners_hold_each_weight_once(tmp_path):
    text = "(float[n,2048] x) => (float[n,1024] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=(weight := normal(2048, 1024))), tmp_path / "m.onnx")
    tracemalloc.start()
    try:
        model = bd.load(tmp_path / "m.onnx")
        assert tracemalloc.get_traced_memory()[0] < 0.2 * weight.nbytes
        runners = [bd.Runner(model) for _ in range(3)]
        assert runners and tracemalloc.get_traced_memory()[0] < 1.2 * weight.nbytes
    finally:
        tracemalloc.stop()
