"""However a run ends, no file holds a weight that is newly not finite, and the best weights are somewhere."""

import itertools
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import benday as bd
from benday.cli import app
from benday.loop import training
from benday.loop.callbacks import best_weights
from support.helpers import assert_same, command, labelled, normal, parse, perceptron, run_onnxruntime
from support.sample_files import measurements, write_csv


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perceptron().save("m.onnx")
    np.savez("data.npz", **labelled(64))
    measurements(Path("data.csv"), lambda x: x[:, :3].argmax(1))


def weights(path):
    return bd.load(path).parameters


def before_step(monkeypatch, number, action):
    step, count = bd.Trainer.step, itertools.count(1)

    def acting(trainer, batch):
        if next(count) == number:
            action(trainer)
        return step(trainer, batch)

    monkeypatch.setattr(bd.Trainer, "step", acting)


def corrupt(trainer):
    trainer.parameters["second.bias"] = [0, np.nan, 0]


def test_a_gradient_that_is_not_finite_under_a_finite_loss_reaches_no_file():
    text = "(float[n,4] x) => (float[n,3] y) { h = MatMul(x, w) a = Abs(h) y = Sqrt(a) }"
    trainer = bd.Trainer(bd.load(parse(text, w=normal(4, 3))), bd.MSE("y"))
    assert np.isfinite(trainer.step({"x": np.zeros((2, 4)), "labels": np.ones((2, 3))})["loss"])
    before = Path("m.onnx").read_bytes()
    for write in (trainer.export, trainer.save):
        with pytest.raises(bd.NonFiniteError, match="'w'"):
            write("m.onnx")
    assert Path("m.onnx").read_bytes() == before


def test_a_weight_may_stay_infinite_but_not_become_so_by_rounding():
    text = "(float16[n,2] x) => (float16[n,2] y) { h = Mul(x, w) y = Max(h, floor) }"
    model = bd.load(parse(text, w=np.ones(2, "f2"), floor=np.array([-np.inf, 0], "f2")))
    trainer = bd.Trainer(model, bd.MSE("y"), trainable=["w", "floor"])
    trainer.export("out.onnx")
    trainer.parameters["w"] = [1, 1e6]
    with pytest.raises(bd.NonFiniteError, match="'w'"):
        trainer.export("out.onnx")


@pytest.mark.parametrize("data", ["data.csv", "data.npz"])
def test_a_run_that_diverges_names_the_step_and_keeps_its_best_epoch(data, monkeypatch):
    job, scored, validate = bd.prepare("m.onnx", data, validation=0.25), [], training.validate
    monkeypatch.setattr(training, "validate", lambda *given: scored.append(validate(*given)) or scored[-1])
    before_step(monkeypatch, 14, corrupt)
    with pytest.raises(bd.NonFiniteError, match=r"after step 13\..* are in out\.interrupted\.onnx"):
        bd.finetune(job, "out.onnx", steps=40, lr=0.5, patience=99 if data == "data.csv" else None)
    assert not Path("out.onnx").exists()
    (held_out,) = job.batches(1000, held_out=True)
    found = bd.Trainer(bd.load("out.interrupted.onnx"), bd.CrossEntropy("logits")).evaluate(held_out)["loss"]
    metrics = [each.metrics for each in scored]
    wanted = min(metrics, key=lambda each: (-each["accuracy"] * (data == "data.csv"), each["loss"]))
    assert found == pytest.approx(wanted["loss"], rel=1e-4)


def test_a_held_out_loss_that_is_not_finite_fails_the_run():
    np.savez("held.npz", x=np.full((3, 2), 3e38, "f"), labels=np.ones((3, 2), "f"))
    np.savez("amounts.npz", x=normal(9, 2), labels=normal(9, 2))
    model = parse("(float[n,2] x) => (float[n,2] y) { y = Mul(x, w) }", w=np.full(2, 5, "f"))
    with pytest.raises(bd.NonFiniteError, match=r"after step 1\. The validation loss is inf"):
        bd.finetune(bd.prepare(model, "amounts.npz", validation="held.npz"), "out.onnx")
    assert not Path("out.onnx").exists()


def test_a_last_update_that_overflows_every_score_fails_the_run():
    text = "(float[n,5] x) => (float[n,3] y) { h = MatMul(x, w) y = MatMul(h, v) }"
    job = bd.prepare(parse(text, w=normal(5, 7), v=normal(7, 3)), "data.npz")
    with pytest.raises(bd.NonFiniteError, match=r"after step 1\. The loss of its last weights is nan"):
        bd.finetune(job, "out.onnx", steps=1, lr=1e30)
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(("dtype", "large"), [(np.float32, 1e20), (np.float16, 300)])
def test_finite_adapters_whose_merge_overflows_reach_no_model(dtype, large):
    trainer = bd.Trainer(bd.lora(perceptron(dtype), rank=2), bd.CrossEntropy("logits"))
    trainer.parameters = {name: np.full_like(array, large) for name, array in trainer.parameters.items()}
    with pytest.raises(bd.NonFiniteError, match=r"'first\.weight'"):
        trainer.export("out.onnx")


def test_a_run_that_skips_most_steps_fails():
    with pytest.raises(bd.NonFiniteError, match=r"after step 6\. Most of its steps are skipped"):
        bd.finetune(bd.prepare("m.onnx", "data.npz"), "out.onnx", steps=10, precision="float16", loss_scale=1e20)
    assert not list(Path().glob("out*"))


def test_a_job_in_which_nothing_would_train_is_refused():
    with pytest.raises(bd.InputError, match="Nothing would train"):
        bd.finetune(bd.prepare("m.onnx", "data.npz"), "out.onnx", frozen="*")


def test_an_output_folder_that_is_gone_loses_nothing_and_replaces_nothing(monkeypatch):
    bd.finetune(bd.prepare("m.onnx", "data.csv"), "whole.onnx", steps=20)
    Path("gone").mkdir(), Path("out.interrupted.onnx").write_text("another run's")
    before_step(monkeypatch, 3, lambda _: shutil.rmtree("gone"))
    with pytest.raises(bd.InputError, match=r"gone/out\.onnx.* are in .*out\.interrupted1\.onnx"):
        bd.finetune(bd.prepare("m.onnx", "data.csv"), "gone/out.onnx", steps=20)
    assert_same(weights("out.interrupted1.onnx"), weights("whole.onnx"))
    assert Path("out.interrupted.onnx").read_text() == "another run's"


def before_export(monkeypatch, number):
    export = bd.Trainer.export
    monkeypatch.setattr(
        bd.Trainer, "export", lambda *given, **named: signal.raise_signal(number) or export(*given, **named)
    )


@pytest.mark.usefixtures("usual_signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGXCPU"])
@pytest.mark.parametrize(("steps", "written"), [(9, "out.interrupted.onnx"), (3, "out.onnx")])
def test_repeated_signals_end_a_program_but_cut_no_write(name, steps, written, monkeypatch, capsys):
    bd.finetune(bd.prepare("m.onnx", "data.npz"), "three.onnx", steps=3)
    number = getattr(signal, name)
    before_step(monkeypatch, 3, lambda _: [signal.raise_signal(number) for _ in range(2)])
    before_export(monkeypatch, number)
    with pytest.raises(KeyboardInterrupt if name == "SIGINT" else SystemExit, match=f"step 3 are in {written}") as end:
        bd.finetune(bd.prepare("m.onnx", "data.npz"), "out.onnx", steps=steps)
    assert name == "SIGINT" or (end.value.code, written in capsys.readouterr().err) == (128 + number, True)
    assert_same(weights(written), weights("three.onnx"))


@pytest.mark.usefixtures("usual_signals")
def test_a_second_ctrl_c_does_not_wait_for_validation(monkeypatch):
    def validate(evaluator, *rest, usual=training.validate):
        for _ in range(2 * bool(evaluator.trainer.step_count)):
            signal.raise_signal(signal.SIGINT)
        return usual(evaluator, *rest)

    monkeypatch.setattr(training, "validate", validate)
    with pytest.raises(KeyboardInterrupt, match=r"step 5 are in out\.interrupted\.onnx"):
        bd.finetune(bd.prepare("m.onnx", "data.csv"), "out.onnx")


def test_a_schedulers_warning_stops_the_command_and_an_earlier_rescue_stays(monkeypatch):
    Path("out.interrupted.onnx").write_text("another run's")
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGUSR1))
    done = CliRunner().invoke(app, ["train", "m.onnx", "data.npz", "-o", "out.onnx", "--steps", "9"])
    assert (done.exit_code, "are in out.interrupted1.onnx" in done.output) == (128 + signal.SIGUSR1, True)
    assert Path("out.interrupted.onnx").read_text() == "another run's"


@pytest.mark.parametrize("lora", [None, 2])
def test_what_trained_outlives_a_base_that_is_overwritten(lora, monkeypatch):
    perceptron(hidden=256).save("m.onnx")
    onnx.save(onnx.load("m.onnx"), "mapped.onnx", save_as_external_data=True, location="mapped.data")
    job, frozen = bd.prepare("m.onnx", "data.npz", lora=lora), () if lora else "first.weight"
    bd.finetune(job, "wanted.onnx", steps=4, frozen=frozen)
    before_step(monkeypatch, 6, lambda _: os.truncate("mapped.data", 0))
    with pytest.raises(bd.ModelError, match=r"overwritten.* from step 4, are in out\.interrupted\.safetensors"):
        bd.finetune(bd.prepare("mapped.onnx", "data.npz", lora=lora), "out.onnx", steps=9, frozen=frozen)
    trainer = bd.Trainer(job.model, job.loss)
    trainer.parameters = load_file("out.interrupted.safetensors")
    trainer.export("found.onnx")
    assert_same(weights("found.onnx"), weights("wanted.onnx"))


def test_any_exception_gets_a_note(monkeypatch):
    bd.finetune(bd.prepare("m.onnx", "data.npz"), "three.onnx", steps=3)
    before_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGALRM))
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt, match=r"from step 3 are in out\.interrupted\.onnx"):
        bd.finetune(bd.prepare("m.onnx", "data.npz"), "out.onnx", steps=9)
    signal.signal(signal.SIGALRM, usual)
    assert_same(weights("out.interrupted.onnx"), weights("three.onnx"))


@pytest.mark.parametrize("folder", [None, "missing"], ids=["on disk", "with no temporary folder"])
def test_large_best_weights_wait_wherever_there_is_room(folder, monkeypatch):
    measurements(Path("noise.csv"), lambda x: normal(len(x), seed=9))
    job = bd.prepare(perceptron(hidden=64, classes=1), "noise.csv", validation=0.5)
    result = bd.finetune(job, "whole.onnx", steps=200)
    assert result["best_step"] < 200
    monkeypatch.setattr(best_weights, "MOST_IN_MEMORY", 1)
    monkeypatch.setattr("tempfile.tempdir", folder)
    bd.finetune(job, "out.onnx", steps=200)
    assert_same(weights("out.onnx"), weights("whole.onnx"))


def started(*options):
    line = [sys.executable, "-m", "benday", "train", "m.onnx", "data.npz", "-o", "out.onnx", *options]
    default = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731  (the tests may run under nohup)
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=default)
    next(text for text in process.stderr if text.startswith("Epoch 2"))
    return process


def test_a_hang_up_keeps_the_weights():
    with started("--epochs", "1000000") as process:
        process.send_signal(signal.SIGHUP), process.send_signal(signal.SIGHUP)
        assert re.search(r"are in out\.interrupted\.onnx", process.stderr.read())
    assert process.returncode == 128 + signal.SIGHUP
    assert weights("out.interrupted.onnx")


@pytest.mark.slow
def test_a_terminal_that_hangs_up_under_the_progress_bar_leaves_the_checkpoint():
    line = [sys.executable, "-m", "benday", "train", "m.onnx", "data.npz", "-o", "out.onnx", "--checkpoint", "state"]
    (ours, theirs), shown = pty.openpty(), b""
    with subprocess.Popen([*line, "--epochs", "1000000"], stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        while b"Epoch 2" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours), process.terminate()
    assert (process.returncode, Path("state").exists()) == (128 + signal.SIGTERM, True)


@pytest.mark.slow
def test_a_run_goes_on_when_nobody_reads_its_progress():
    with started("--epochs", "3000") as process:  # more lines than a pipe holds
        process.stderr.close()
    assert process.returncode == 0
    assert weights("out.onnx")


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_leaves_the_model():
    Path("states").mkdir()
    with started("--epochs", "3000", "--checkpoint", "states/a") as process:
        shutil.rmtree("states")
        assert re.search(r"states/a.* from step 6,000 are in out\.onnx", process.stderr.read())
    assert process.returncode == 2
    assert weights("out.onnx")


@pytest.mark.parametrize(("value", "word"), [(np.inf, "infinite"), (-np.inf, "infinite"), (np.nan, "NaN")])
@pytest.mark.parametrize("name", ["x", "labels"])
def test_data_that_is_not_finite_is_found_with_its_row(name, value, word):
    arrays = {"x": normal(50, 5), "labels": normal(50, 3)}
    arrays[name][41, 2] = value
    np.savez("bad.npz", **arrays)
    with pytest.raises(bd.InputError, match=f"'{name}' .* {word} .* row 41"):
        bd.prepare("m.onnx", "bad.npz")


def test_scores_that_are_not_finite_are_no_prediction():
    bd.load(parse("(float[n,2] x) => (float[n,2] y) { y = Log(x) }")).save("log.onnx")
    write_csv(Path("rows.csv"), "ab", [[1, 2], [0, 3], [4, -1]])
    done = command("run", "log.onnx", "rows.csv", "-o", "found.csv")
    assert (done.returncode, "row 3" in done.stderr, Path("found.csv").exists()) == (2, True, False)
    assert bd.predict("log.onnx", write_csv(Path("rows.csv"), "ab", [[1, 2], [0, 3]]))["prediction"] == ["1", "1"]


def test_a_float16_file_has_its_small_gradients_by_default():
    w, x = (normal(16, 4096) / 16).astype("f2"), np.abs(normal(1024, 16, seed=1)).astype("f2")
    model = parse("(float16[n,16] x) => (float16[n,4096] y) { y = MatMul(x, w) }", w=w)
    y = run_onnxruntime(model, {"x": x})["y"].astype(float)
    labels = (y + 0.03).astype("f2")
    found = bd.Trainer(bd.load(model), bd.MSE("y")).gradients({"x": x, "labels": labels})["w"]
    np.testing.assert_allclose(found, x.T.astype(float) @ (2 * (y - labels) / y.size), rtol=0.05)


def test_a_float16_files_large_gradients_do_not_overflow_by_default():
    model = parse("(float16[n,2] x) => (float16[n,2] y) { y = Mul(x, w) }", w=np.ones(2, "f2"))
    trainer, batch = bd.Trainer(bd.load(model), bd.MSE("y"), bd.SGD(lr=0.01)), {"x": [[8, 4]], "labels": [[0.0, 0]]}
    assert trainer.gradients(batch)["w"].tolist() == [64, 16]
    assert trainer.loss_scale == 2**16
    trainer.step(batch)
    assert (trainer.step_count, trainer.skipped_steps) == (1, 0)
    np.testing.assert_allclose(trainer.parameters["w"], [0.36, 0.84], rtol=1e-3)
