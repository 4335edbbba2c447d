import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import benday as bd
from support.helpers import assert_same, command, labelled, perceptron
from support.internals import stored
from support.resuming import advance, demanding_trainer

LOSS = bd.CrossEntropy("logits")


def in_new_process(code):
    prelude = "import signal\nfrom support.helpers import *\nfrom support.resuming import *\n"
    return subprocess.run([sys.executable, "-c", prelude + code], timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
def test_resuming_in_a_new_process_is_exact(threads, tmp_path):
    straight, half, resumed = (str(tmp_path / name) for name in ("straight", "half", "resumed"))
    advance(demanding_trainer(), range(6)).save(straight)
    advance(demanding_trainer(), range(3)).save(half)
    code = f"t = demanding_trainer({threads}, seed=0); t.restore({half!r}); advance(t, range(3, 6)).save({resumed!r})"
    assert in_new_process(code).returncode == 0
    expected = load_file(straight)
    assert expected["counter/skipped_steps"] >= 1 and expected["counter/steps"] >= 4
    assert {k: v.tobytes() for k, v in load_file(resumed).items()} == {k: v.tobytes() for k, v in expected.items()}
    assert expected["first_moment/second.weight"].shape == (32, 16, 3, 3)


def test_a_process_killed_while_saving_leaves_the_old_checkpoint(tmp_path):
    path = tmp_path / "state.safetensors"
    bd.Trainer(perceptron(), LOSS).save(path)
    before = path.read_bytes()
    # Past this limit on a file's size, the system kills the process in the middle of its write.
    code = f"""import resource
t = bd.Trainer(perceptron(hidden=5000), bd.CrossEntropy("logits"))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
t.save({str(path)!r})"""
    assert in_new_process(code).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before


def with_metadata(path, **changes):
    save_file(load_file(path), path, safe_open(path, "numpy").metadata() | changes)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.unlink(), "missing"),
        (lambda path: with_metadata(path, version="3"), "newer format version 3"),
        (lambda path: save_file({"a": np.zeros(1)}, path), "not written by Trainer.save"),
        (lambda path: bd.Trainer(perceptron(), LOSS, bd.Adam()).save(path), "optimizer Adam, not AdamW"),
        (lambda path: bd.Trainer(perceptron(hidden=8), LOSS).save(path), "'weight/first.weight'"),
        (lambda path: bd.Trainer(perceptron(), LOSS, frozen="first").save(path), "lacks 'first_moment/first.bias'"),
        (lambda path: bd.Trainer(perceptron(dropout=0.5), LOSS).save(path), "another model"),
    ],
)
def test_an_unfit_checkpoint_is_refused_by_name_and_changes_nothing(corrupt, message, tmp_path):
    trainer, path = bd.Trainer(perceptron(), LOSS), tmp_path / "state.safetensors"
    trainer.save(path)
    trainer.step(labelled())
    before = stored(trainer)
    corrupt(path)
    with pytest.raises(bd.ModelError, match=rf"state\.safetensors.*{message}"):
        trainer.restore(path)
    assert stored(trainer) == before


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_saves_on_a_signal_and_resumes_at_the_same_place(number, tmp_path):
    perceptron(dropout=0.1).save(tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", **labelled(rows=1003))
    base = ["train", "m.onnx", "data.npz", "--batch-size", "7", "--json"]
    line = [sys.executable, "-m", "benday", *base, "-o", "resumed.onnx", "--checkpoint", "state", "--epochs", "100000"]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(text for text in process.stderr if text.startswith("Epoch 1"))
        process.send_signal(number)
        assert "to resume" in process.stderr.read()
    assert process.returncode == 128 + number
    steps = ["--steps", load_file(tmp_path / "state")["counter/steps"] + 200]
    resumed = command(*base, *steps, "-o", "resumed.onnx", "--checkpoint", "state", cwd=tmp_path)
    straight = command(*base, *steps, "-o", "straight.onnx", cwd=tmp_path)
    assert json.loads(resumed.stdout)["loss"] == json.loads(straight.stdout)["loss"]
    assert_same(*(bd.load(tmp_path / name).parameters for name in ("resumed.onnx", "straight.onnx")))
    other = command(*base, "--seed", 1, "-o", "resumed.onnx", "--checkpoint", "state", cwd=tmp_path)
    assert (other.returncode, "another seed" in other.stderr) == (2, True)


def test_adapters_are_not_restored_at_another_alpha(tmp_path):
    first, second = (bd.Trainer(bd.lora(perceptron(), alpha=each), bd.CrossEntropy("logits")) for each in (16, 32))
    first.save(tmp_path / "state")
    with pytest.raises(bd.ModelError, match="alpha"):
        second.restore(tmp_path / "state")
