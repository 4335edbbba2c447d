"""Callbacks see each step of `finetune`, and can stop it. A loop of one's own can do what the built-in one does."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import benday as bd
from support.helpers import assert_same, labelled, perceptron
from support.sample_files import measurements

LOSS = bd.CrossEntropy("logits")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perceptron().save("m.onnx")
    np.savez("data.npz", **labelled(64))
    measurements(Path("data.csv"), lambda x: x[:, :3].argmax(1))


def weights(path):
    return bd.load(path).parameters


def test_reports_are_those_of_a_loop_of_ones_own():
    def optimizer():
        return bd.AdamW(lr=lambda step: 0.01 / (1 + step))

    job, reports = bd.prepare("m.onnx", "data.npz"), []
    result = bd.finetune(job, "out.onnx", epochs=2, batch_size=32, optimizer=optimizer(), callbacks=[reports.append])
    trainer = bd.Trainer(job.model, job.loss, optimizer())
    losses = [float(trainer.step(batch)["loss"]) for epoch in range(2) for batch in job.batches(32, epoch=epoch)]
    assert reports == [{"step": step, "loss": loss, "lr": 0.01 / step} for step, loss in enumerate(losses, 1)]
    assert result["stopped_early"] is False
    assert_same(weights("out.onnx"), trainer.parameters)


def test_validation_is_reported_when_it_is_scored_and_a_callback_cannot_change_it():
    def meddle(report):
        report.get("validation", {}).clear()
        return 17  # as a file's write method would

    reports = []
    result = bd.finetune(bd.prepare("m.onnx", "data.csv"), "out.onnx", steps=12, callbacks=(meddle, reports.append))
    scored = {report["step"]: report["validation"]["loss"] for report in reports if "validation" in report}
    assert scored == {entry["step"]: entry["validation"]["loss"] for entry in result["history"] if entry["step"]}
    assert (list(scored), max(report["lr"] for report in reports)) == ([5, 10, 12], pytest.approx(0.01))


@pytest.mark.parametrize("data", ["data.csv", "data.npz"])
def test_true_stops_the_run_with_its_weights_scored_and_written(data):
    job, options, seen = bd.prepare("m.onnx", data), {"optimizer": bd.AdamW(lr=lambda step: 0.01)}, []
    expected = bd.finetune(job, "three.onnx", steps=3, **options)
    callbacks = [lambda report: np.int64(report["step"]) == 3, seen.append]
    result = bd.finetune(job, "out.onnx", steps=40, callbacks=callbacks, **options)
    assert (result["stopped_early"], result["steps"], len(seen)) == (True, 3, 3)
    assert (result["validation"], result["history"]) == (expected["validation"], expected["history"])
    assert_same(weights("out.onnx"), weights("three.onnx"))
    assert not list(Path().glob("*checkpoint*"))


def test_a_stopped_run_goes_on_from_a_named_checkpoint():
    job, reports = bd.prepare("m.onnx", "data.npz"), []
    bd.finetune(job, "whole.onnx", steps=6)
    bd.finetune(job, "out.onnx", steps=6, checkpoint="state", callbacks=[lambda report: report["step"] == 3])
    with pytest.warns(UserWarning, match="Resuming"):
        bd.finetune(job, "out.onnx", steps=6, checkpoint="state", callbacks=[reports.append])
    assert [report["step"] for report in reports] == [4, 5, 6]
    assert_same(weights("out.onnx"), weights("whole.onnx"))


def test_a_callback_that_raises_loses_no_work():
    with pytest.raises(ZeroDivisionError, match=r"from step 3 are in out\.interrupted\.onnx"):
        bd.finetune(bd.prepare("m.onnx", "data.npz"), "out.onnx", steps=9, callbacks=[lambda r: 1 / (3 - r["step"])])


@pytest.mark.parametrize("callbacks", [print, None, "log", [print, 3]])
def test_what_is_no_list_of_functions_is_refused(callbacks):
    with pytest.raises(bd.InputError, match="list of functions"):
        bd.finetune(bd.prepare("m.onnx", "data.npz"), "out.onnx", callbacks=callbacks)


def test_other_weights_are_exported_while_the_trainer_keeps_its_own():
    trainer = bd.Trainer(bd.lora(perceptron()), LOSS)
    trainer.step(labelled())
    best = {name: trainer.parameters[name] for name in trainer.trainable}
    trainer.export("then.onnx")
    trainer.step(labelled())
    present = dict(trainer.parameters)
    trainer.export("best.onnx", parameters=best)
    assert_same(weights("best.onnx"), weights("then.onnx"))
    assert_same(trainer.parameters, present)
    name = trainer.trainable[0]
    for parameters, error in [
        ({"first.lora": best[name]}, bd.InputError),
        ({name: np.ones(1)}, bd.InputError),
        ({name: best[name] * np.nan}, bd.NonFiniteError),
    ]:
        with pytest.raises(error, match=r"first\.lora"):
            trainer.export("bad.onnx", parameters=parameters)
    assert not Path("bad.onnx").exists()


def test_a_fingerprint_in_a_checkpoint_tells_runs_apart():
    def fingerprint(**settings):
        return bd.Trainer(perceptron(), LOSS, bd.AdamW(**settings)).fingerprint()

    trainer = bd.Trainer(perceptron(), LOSS)
    trainer.save("state", metadata={"start": json.dumps(trainer.fingerprint())})
    with safe_open("state", "numpy") as file:
        assert json.loads(file.metadata()["start"]) == fingerprint() != fingerprint(weight_decay=0.5)
    trainer.step(labelled())
    assert {key for key, value in trainer.fingerprint().items() if value != fingerprint()[key]} == {"weights"}
    for metadata in ({"version": "7"}, {"epoch": 3}):
        with pytest.raises(bd.InputError, match="metadata"):
            trainer.save("state", metadata=metadata)
