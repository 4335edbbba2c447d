"""The files that docs/internals/extending.md adds are all that each of its additions needs."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import benday as bd
from support import ROOT
from support.checkpoints import batch_for, recorded, write_checkpoint, write_recorded
from support.helpers import assert_same, command, command_in_new_process, labelled, normal, parse, perceptron
from support.sample_files import measurements, read_csv

pytestmark = pytest.mark.slow
ADDED = dict(
    re.findall(r"```python\n# (src/\S+)\n(.*?)```", (ROOT / "docs/internals/extending.md").read_text(), re.DOTALL)
)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """Runs a command on a copy of the package that has them."""
    root = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "src" / "benday", root / "src" / "benday")
    assert len(ADDED) == 7
    for path, source in ADDED.items():
        (root / path).write_text(source)

    def run(line):
        if line.startswith("python "):
            arguments = [sys.executable, "-c", line.removeprefix("python ")]
            return json.loads(subprocess.check_output(arguments, env=os.environ | {"PYTHONPATH": str(root / "src")}))
        done = command(*line.split(), "--json", env=os.environ | {"PYTHONPATH": str(root / "src")})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_op_runs_and_trains(extended):
    x, w = normal(6, 3), normal(3, seed=1)
    model = parse("(float[n,3] x) => (float[n,3] y) { h = Mul(x, w) y = com.example.Snake<alpha=2.0>(h) }", w=w)
    model.opset_import.add(domain="com.example", version=1)
    onnx.save(model, "m.onnx")
    np.savez("data.npz", x=x, labels=np.zeros_like(x))
    result = extended("train m.onnx data.npz --optimizer sgd --lr 1 --steps 1 --trainable w -o out.onnx")
    y = x * w + np.sin(2 * x * w) ** 2 / 2
    assert result["loss"] == pytest.approx(np.mean(y**2), rel=1e-5)
    gradient = (2 * y * (1 + np.sin(4 * x * w)) * x).sum(0) / x.size
    trained = onnx.numpy_helper.to_array(onnx.load("out.onnx").graph.initializer[0])
    np.testing.assert_allclose(trained, w - gradient, atol=1e-5)


def test_a_pattern_applies_and_can_be_turned_off(extended):
    onnx.save(parse("(float[4] x) => (float[4] y) { r = Relu(x) a = Abs(r) y = Exp(a) }"), "m.onnx")
    assert extended("plan m.onnx --inference")["applied"] == {"AbsOfRelu": 1}
    assert extended("plan m.onnx --inference --disable AbsOfRelu")["applied"] == {}


@pytest.fixture(params=["in the source", "as a plugin"])
def with_file(request, extended):
    """Runs a command with one of the files, in the package or else named by --plugin."""

    def run(path, line):
        if request.param == "in the source":
            return extended(line)
        Path("plugin.py").write_text(ADDED[f"src/benday/{path}"])
        done = command_in_new_process(*line.split(), "--plugin", "plugin.py", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_task_trains_and_predicts(with_file, tmp_path):
    _, x = measurements(tmp_path / "data.csv", lambda x: 1 / (1 + np.exp(-2 * x[:, 1])))
    perceptron().save("m.onnx")
    with_file("tasks/kinds/chance.py", "train m.onnx data.csv --task chance -o tuned.onnx")
    with_file("tasks/kinds/chance.py", "run tuned.onnx data.csv -o found.csv")
    found = [float(row["prediction"]) for row in read_csv(tmp_path / "found.csv")]
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-2 * x[:, 1])), atol=0.1)


def test_an_architecture_loads(with_file):
    """With a gate that equals the up projection, Llama's ReLU is Arcee's squared ReLU."""
    case = recorded()["LlamaForCausalLM"]
    shapes = {name: shape for name, shape in case["shapes"].items() if "gate_proj" not in name}
    weights = write_checkpoint(
        "m", case["config"] | {"model_type": "arcee", "architectures": ["ArceeForCausalLM"]}, shapes
    )
    llama = bd.load(write_recorded("llama", "LlamaForCausalLM", hidden_act="relu"))
    llama = llama.with_arrays({name: weights[name.replace("gate_proj", "up_proj")] for name in llama.arrays})
    batch = batch_for(case["config"], ["input_ids", "attention_mask"])
    np.savez("data.npz", **batch)
    with_file("models/architectures/arcee.py", "run m data.npz -o found.npz")
    np.testing.assert_allclose(np.load("found.npz")["logits"], bd.Runner(llama).run(batch)["logits"], atol=1e-5)


def test_a_loss_scores(extended):
    perceptron().save("m.onnx")
    x = labelled()["x"]
    logits = bd.Runner(perceptron()).run({"x": x})["logits"]
    np.savez("data.npz", x=x, labels=np.sign(normal(6, 3)))
    found = extended(
        "python import benday as bd, numpy as np; from benday.training.hinge import Hinge; "
        "print(bd.Trainer(bd.load('m.onnx'), Hinge('logits')).step(dict(np.load('data.npz')))['loss'])"
    )
    assert found == pytest.approx(np.maximum(1 - logits * np.sign(normal(6, 3)), 0).mean(), rel=1e-5)


def test_a_data_format_is_read_and_an_output_format_is_written(extended, tmp_path):
    measurements(tmp_path / "data.csv", lambda x: x[:, 1])
    rows = read_csv(tmp_path / "data.csv")
    with sqlite3.connect("data.sqlite") as database:
        columns = ", ".join(f'"{name}"' for name in rows[0])
        database.execute(f"create table examples ({columns})")
        database.executemany(
            f"insert into examples values ({', '.join('?' * len(rows[0]))})", [list(row.values()) for row in rows]
        )
    perceptron().save("m.onnx")
    expected = extended("train m.onnx data.csv --steps 5 -o tuned.onnx")
    assert extended("train m.onnx data.sqlite --steps 5 --format npz")["loss"] == expected["loss"]
    weights = bd.load("tuned.onnx").parameters
    assert_same({name: np.load("tuned.npz")[name] for name in weights}, weights)
