"""With default settings, a long run can be resumed, and no job overwrites another."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.loop import precision
from benday.loop.callbacks import checkpointing, emergency_save
from support.helpers import assert_same, command, normal, perceptron
from support.sample_files import measurements, write_csv
from support.text_models import reviews, save_tokenizer, transformer

LINE = ["train", "m.onnx", "noise.csv", "--steps", "60", "--json"]
FILES = {"m.onnx", "noise.csv"}


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perceptron(classes=1).save("m.onnx")
    measurements(Path("noise.csv"), lambda x: normal(len(x), seed=1))


def finetune(output="out.onnx", model="m.onnx", lora=None, **options):
    return bd.finetune(bd.prepare(model, "noise.csv", lora=lora), output, **{"steps": 60} | options)


def kill(run, after_steps=22):
    """Runs a job as if each step took minutes, and ends it with no chance to write anything."""
    step, count = bd.Trainer.step, itertools.count()

    def dying(trainer, batch):
        if next(count) == after_steps:
            raise Killed
        return step(trainer, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(bd.Trainer, "step", dying)
        patch.setattr(emergency_save.EmergencySave, "save", lambda *_: "")
        patch.setattr(checkpointing.Checkpointing, "save_if_due", lambda saver: saver.save())
        run()


def written():
    return set(os.listdir()) - FILES


def test_the_same_command_resumes_and_cleans_up():
    whole = command(*LINE, "-o", "whole.onnx")
    assert written() == {"whole.onnx", "whole.loss.svg"}
    kill(lambda: command(*LINE))
    resumed = command(*LINE)
    assert "Resuming from tuned.onnx.checkpoint, after batch 22." in resumed.stderr
    assert resumed.stdout.replace("tuned", "whole") == whole.stdout
    assert_same(bd.load("tuned.onnx").parameters, bd.load("whole.onnx").parameters)
    assert written() == {"whole.onnx", "whole.loss.svg", "tuned.onnx", "tuned.loss.svg"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lr": 0.003}, "peak learning rate"),
        ({"steps": 61}, "number of steps"),
        ({"optimizer": bd.AdamW(lr=lambda step: 0.01)}, "learning rate schedule"),
    ],
)
def test_another_run_starts_anew_and_leaves_the_checkpoint(change, cause):
    expected = finetune("whole.onnx", **change)
    kill(finetune)
    with pytest.warns(UserWarning, match=f"another {cause}"):
        kill(lambda: finetune(**change), after_steps=7)
    with pytest.warns(UserWarning, match=r"checkpoint2, after batch 7"):
        assert finetune(**change)["history"] == expected["history"]
    with pytest.warns(UserWarning, match=r"checkpoint, after batch 22"):
        finetune()
    assert not list(Path().glob("*checkpoint*"))


def test_adapters_of_another_base_do_not_resume():
    other = bd.Trainer(bd.load("m.onnx"), bd.MSE("logits"))
    other.parameters["first.bias"] += 1
    other.export("other.onnx")
    kill(lambda: finetune(lora=2))
    with pytest.warns(UserWarning, match="another base model"):
        finetune(model="other.onnx", lora=2)


def test_it_can_be_turned_off_or_named():
    kill(lambda: command(*LINE, "--no-checkpoint"))
    kill(lambda: finetune(checkpoint=False))
    assert not written()
    kill(lambda: finetune(checkpoint="state"))
    with pytest.warns(UserWarning, match="Resuming from state"):
        finetune(checkpoint="state", steps=70)
    assert written() == {"out.onnx", "out.loss.svg", "state", "state.best"}
    assert "contradict" in command(*LINE, "--no-checkpoint", "--checkpoint", "state").stderr


def test_a_default_checkpoint_that_cannot_be_written_ends_no_run(monkeypatch):
    def full(*_, **__):
        raise bd.InputError("Cannot write it: No space left on device.")

    monkeypatch.setattr(bd.Trainer, "save", full)
    monkeypatch.setattr(checkpointing, "SECONDS_BEFORE_FIRST_SAVE", -1)
    with pytest.warns(UserWarning, match="The run goes on.*No space left"):
        assert finetune()["steps"] == 60
    assert written() == {"out.onnx", "out.loss.svg"}


@pytest.mark.parametrize(
    ("first", "second", "taken"),
    [
        ({"output": "tuned.onnx"}, [], "tuned.onnx"),
        ({"output": "out.onnx"}, ["-o", "./out.onnx"], "out.onnx"),
        ({"checkpoint": "state"}, ["--checkpoint", "state"], "state"),
    ],
)
def test_a_place_that_a_running_job_writes_is_refused(first, second, taken):
    attempts = []

    def schedule(step):
        if step == 1:
            attempts.append(command(*LINE, *second))
        return 0.01

    finetune(steps=2, optimizer=bd.AdamW(lr=schedule), **first)
    assert attempts[0].returncode == 2 and f"Another job is writing '{taken}'" in attempts[0].stderr
    assert not list(Path().glob(".*"))


def test_numpy_scalars_and_a_schedule_with_state_can_be_saved():
    options = {"steps": np.int64(60), "batch_size": np.int32(32), "lr": np.float32(0.01), "patience": np.int64(99)}
    kill(lambda: finetune(**options))
    with pytest.warns(UserWarning, match="Resuming"):
        finetune(**options)
    asked = []
    kill(lambda: finetune(optimizer=bd.AdamW(lr=lambda step: asked.append(step) or 0.01)))
    assert asked == list(range(22))


@pytest.mark.slow
@pytest.mark.parametrize("first_has_dots", [False, True])
def test_a_run_keeps_its_default_precision_on_another_processor(first_has_dots, monkeypatch):
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")
    job = bd.prepare("encoder.onnx", write_csv(Path("a.csv"), ["text", "label"], reviews(4)))
    monkeypatch.setattr(precision, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(precision, "bfloat16_method", lambda: "int16" if first_has_dots else "widening")
    kill(lambda: bd.finetune(job, "out.onnx", steps=3), after_steps=2)
    monkeypatch.setattr(precision, "bfloat16_method", lambda: "widening" if first_has_dots else "int16")
    with pytest.warns(UserWarning, match="Resuming .* after batch 2"):
        bd.finetune(job, "out.onnx", steps=3)
