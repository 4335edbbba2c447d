"""A resume goes on with the same run, or refuses before its first step."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

import benday as bd
from benday.loop.callbacks.checkpointing import Checkpointing
from support.helpers import assert_same, labelled, normal, parse, perceptron, train
from support.resuming import save_as_version_1
from support.sample_files import image_model, measurements, write_csv

LINE = "m.onnx noise.csv --validation held.csv --checkpoint state --epochs 40"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perceptron(hidden=64, classes=1).save("m.onnx")
    for seed, name in enumerate(("noise.csv", "held.csv", "other.csv"), 1):
        measurements(Path(name), lambda x, seed=seed: normal(len(x), seed=seed))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("--validation other.csv", "validation set"),
        ("--validation 0", "validation set"),
        ("--lr 0.5", "learning rate"),
        ("--weight-decay 0.5", "weight_decay"),
        ("--loss l1", "loss"),
        ("--clip-norm 1", "clip norm"),
        ("--precision bfloat16", "precision"),
    ],
)
def test_other_settings_are_refused(change, cause):
    train(LINE)
    before = Path("state").read_bytes()
    with pytest.raises(bd.InputError, match=f"another .*{cause}"):
        train(f"{LINE.replace('--validation held.csv', '') if 'validation' in change else LINE} {change}")
    assert Path("state").read_bytes() == before


@pytest.mark.parametrize(("options", "cause"), [("", "starting model"), ("--lora 2", "LoRA base")])
def test_a_model_that_the_run_has_replaced_is_refused(options, cause):
    perceptron().save("m.onnx")
    np.savez("data.npz", **labelled(40))
    train(line := f"m.onnx data.npz --checkpoint state {options}")
    shutil.copy("out.onnx", "m.onnx")
    with pytest.raises(bd.Error, match=cause):
        train(line)


def test_other_attributes_and_another_trainable_set_are_refused():
    def save(slope):
        nodes = f"h = MatMul(x, w) a = LeakyRelu<alpha = {slope}>(h) y = MatMul(a, v)"
        bd.load(parse(f"(float[n,5] x) => (float[n,3] y) {{ {nodes} }}", w=normal(5, 7), v=normal(7, 3))).save("m.onnx")

    save(0.1), np.savez("data.npz", **labelled(40))
    train(line := "m.onnx data.npz --checkpoint state --optimizer sgd")  # no state of the optimizer shows what trains
    with pytest.raises(bd.InputError, match="another trainable set"):
        train(f"{line} --frozen w")
    save(0.9)
    with pytest.raises(bd.ModelError, match="nodes have other settings"):
        train(line)


def test_a_trainers_checkpoint_past_the_end_of_the_schedule_is_refused():
    job = bd.prepare("m.onnx", "noise.csv")
    trainer = bd.Trainer(job.model, job.loss)
    trainer.step(next(job.batches(32))), trainer.save("state")
    with pytest.raises(bd.InputError, match="fallen to zero"):
        train("m.onnx noise.csv --checkpoint state --steps 1")


def test_a_resumed_run_that_diverges_keeps_the_weights_that_it_resumed_with(monkeypatch):
    train((line := "m.onnx noise.csv --validation 0 --checkpoint state --epochs ") + "1")
    step = bd.Trainer.step

    def spoiling(trainer, batch):
        results = step(trainer, batch)
        trainer.parameters["first.bias"] = [np.nan] * 64
        return results

    monkeypatch.setattr(bd.Trainer, "step", spoiling)
    with pytest.raises(bd.NonFiniteError, match=r"from step 5 are in out\.interrupted\.onnx"):
        train(line + "2")
    assert_same(bd.load("out.interrupted.onnx").parameters, bd.load("out.onnx").parameters)


def test_the_best_weights_replace_no_pipe():
    os.mkfifo("state.best")
    with pytest.raises(bd.InputError, match=r"state\.best.* a pipe or device"):
        train(LINE)


def test_other_images_under_the_same_names_are_refused(photos):
    image_model().save("m.onnx")
    train(line := f"m.onnx {photos} --image-size 8 --steps 1 --validation 0 --checkpoint state")
    with pytest.raises(bd.InputError, match="another training set"):
        train(line.replace("size 8", "size 9"))
    Image.new("RGB", (9, 9)).save(photos / "red/0.png")
    with pytest.raises(bd.InputError, match="another training set"):
        train(line)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")])
def test_the_best_weights_are_checked_first_and_can_be_given_up(damage):
    assert train(LINE)["best_step"] < 200
    damage(Path("state.best"))
    with pytest.raises(bd.InputError, match=r"state\.best.* empty file in its place\.$"):
        train(LINE)
    Path("state.best").write_bytes(b"")
    assert train(LINE)["best_step"] == 200


def test_a_kill_between_the_checkpoint_and_its_best_weights_parts_neither(monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(Checkpointing, "_promote_next_best", lambda _: None)
        first, weights = train(LINE), bd.load("out.onnx").parameters
    assert not Path("state.best").exists()
    assert train(LINE) == first
    assert_same(bd.load("out.onnx").parameters, weights)
    assert sorted(path.name for path in Path().glob("state*")) == ["state", "state.best"]


def test_an_earlier_releases_run_on_duplicates_goes_on_without_its_scores():
    write_csv(Path("a.csv"), [*"abcde", "label"], [[*normal(5, seed=row % 20), row % 20 / 7] for row in range(60)])
    line = "m.onnx a.csv --checkpoint state --epochs "
    train(line + "2")
    with safe_open("state", "numpy") as file:
        metadata = file.metadata()
    progress = json.loads(metadata["progress"])
    del progress["best_position"], progress["top_errors"]
    progress["course"]["training set"] = "of another split"
    progress["history"][-1][1]["loss"] = 0  # as if its validation rows were memorized
    save_as_version_1("state", bd.prepare("m.onnx", "a.csv").model, progress=json.dumps(progress))
    for epochs in ("3", "4"):
        result = train(line + epochs)
        assert result["best_step"] > 4 and "trained on validation rows" in result["cautions"][0]
