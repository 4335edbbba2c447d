import signal
import subprocess
import sys

import numpy as np
import pytest

import benday as bd
from benday.cli import app
from benday.cli.demo import digits
from benday.tasks.jobs.splitting import split
from support.helpers import command, labelled, normal, parse, perceptron, result_of, run_onnxruntime


@pytest.fixture
def folder(tmp_path):
    """A model, and 103 rows sorted by class, which only shuffling learns from."""
    perceptron().save(tmp_path / "m.onnx")
    x = normal(103, 5)
    x = x[np.argsort(x[:, :3].argmax(1))]
    np.savez(tmp_path / "data.npz", x=x, labels=x[:, :3].argmax(1))
    return tmp_path


def test_demo(tmp_path):
    assert result_of("demo", cwd=tmp_path)["validation"]["accuracy"] >= 0.97
    held_out = split(digits(), 0.2, 0)[1].arrays
    predicted = run_onnxruntime(tmp_path / "digits.onnx", held_out)["logits"].argmax(1)
    assert (predicted == held_out["labels"]).mean() >= 0.97


def test_train_then_run(folder):
    options = ["--epochs", 12, "--batch-size", 10, "--lr", 0.03, "--validation", "data.npz"]
    result = result_of("train", "m.onnx", "data.npz", "-o", "m.onnx", *options, cwd=folder)
    assert result["steps"] == 12 * 11
    data = dict(np.load(folder / "data.npz"))
    whole = bd.Trainer(bd.load(folder / "m.onnx"), bd.CrossEntropy("logits")).evaluate(data)
    assert result["validation"]["loss"] == pytest.approx(float(whole["loss"]), rel=1e-5)
    assert result["validation"]["accuracy"] == (whole["logits"].argmax(1) == data["labels"]).mean() > 0.9

    np.savez(folder / "new.npz", X=data["x"].astype(np.float64))
    assert result_of("run", "m.onnx", "new.npz", "-o", "out.npz", cwd=folder)["rows"] == 103
    np.testing.assert_allclose(np.load(folder / "out.npz")["logits"], whole["logits"], atol=1e-5)


def test_a_model_with_a_fixed_batch_size(folder):
    bd.load(parse("(float[4,5] x) => (float[4,3] y) { y = MatMul(x, w) }", w=normal(5, 3))).save(folder / "fixed.onnx")
    assert result_of("train", "fixed.onnx", "data.npz", "-o", "out.onnx", cwd=folder)["steps"] == 25
    result_of("run", "fixed.onnx", "data.npz", "-o", "out.npz", cwd=folder)
    expected = np.load(folder / "data.npz")["x"] @ normal(5, 3)
    np.testing.assert_allclose(np.load(folder / "out.npz")["y"], expected, atol=1e-5)


def test_inspect_gives_reasons_and_keeps_names_as_text(folder):
    proto = parse(
        "(float[2] x) => (float[2] y) { a = Mul(x, w)  b = Mul(a, k)  y = my.Op(b) }", w=normal(2), k=np.float32(2)
    )
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = "[bold]w\x1b[2J"
    (folder / "odd.onnx").write_bytes(proto.SerializeToString())
    text = command("inspect", "odd.onnx", cwd=folder).stdout
    assert all(each in text for each in ("[bold]w\\x1b[2J", "a scalar", "my.Op"))
    assert not result_of("inspect", "m.onnx", "--frozen", "first", cwd=folder)["initializers"]["first.bias"]["trains"]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": normal(90, 5), "labels": [0] * 77 + [3] + [0] * 12}, [], "value 3"),
        ({"x": normal(9, 5), "labels": [0] * 8}, [], "'x' has 9, 'labels' has 8"),
        ({"x": np.full((2, 5), np.nan), "labels": [0, 0]}, [], "NaN at [0, 0]"),
        ({"x": normal(9, 5)}, [], "no array 'labels'"),
        (None, [], "cannot be read as a .npz"),
        ({"x": normal(2, 5), "labels": [0, 0]}, ["--optimizer", "adamm"], "'adam'"),
        ({"x": normal(2, 5), "labels": [0, 0]}, ["-o", "nowhere/out.onnx"], "not a writable folder"),
    ],
)
def test_bad_input_exits_with_a_message_before_training(folder, arrays, options, message):
    np.savez(folder / "bad.npz", **arrays) if arrays else (folder / "bad.npz").write_text("x,labels\n")
    output = [] if "-o" in options else ["-o", "out.onnx"]
    done = command("train", "m.onnx", "bad.npz", *output, *options, cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert "Training" not in done.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train m.onnx a.csv -o out.onnx --validation b --validation=c", r"--validation .*\['b', 'c'\]"),
        ("train m.onnx a.csv -o out.onnx --lr 1 --lr 2", "--lr takes one"),
        ("run m.onnx a.csv -oa.npz --output b.npz", "--output/-o takes one"),
        ("inspect m.onnx --repair --no-repair", "--repair/--no-repair takes one"),
        ("plan m.onnx --shape x=2x5 --shape x=3x5", "two shapes"),
        ("plan m.onnx --lora-targets first", "not its rank"),
        ("plan m.onnx --inference --optimizer sgd --momentum 0", "use for --optimizer, --momentum"),
        ("plan m.onnx --inference --precision float16 --frozen first", "use for --frozen, --precision"),
    ],
)
def test_no_option_is_passed_over(folder, monkeypatch, line, cause):
    monkeypatch.chdir(folder)
    with pytest.raises(bd.InputError, match=cause):
        app(line.split(), standalone_mode=False)


def test_an_option_may_be_repeated_if_nothing_is_lost(folder, capsys):
    options = "--inference --shape x=2x5 --threads 1 --threads 1 --disable Fuse --disable InPlace --json --json"
    app(["plan", str(folder / "m.onnx"), *options.split()], standalone_mode=False)
    assert '"kernels"' in capsys.readouterr().out


def test_an_interrupted_run_keeps_its_weights(folder):
    line = [sys.executable, "-m", "benday", "train", "m.onnx", "data.npz", "-o", "out.onnx", "--epochs", "1000000"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background job ignores it)
    with subprocess.Popen(line, cwd=folder, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        next(text for text in process.stderr if text.startswith("Epoch 2"))
        process.send_signal(signal.SIGINT)
        assert "Interrupted" in process.stderr.read()
    assert not (folder / "out.onnx").exists()
    rescued = bd.load(folder / "out.interrupted.onnx").parameters["first.bias"]
    assert not np.array_equal(rescued, perceptron().parameters["first.bias"])


@pytest.mark.slow
def test_the_demo_is_as_accurate_in_16_bits(tmp_path):
    results = [result_of("demo", "--precision", each, cwd=tmp_path) for each in ("float32", "float16", "bfloat16")]
    accuracies = [each["validation"]["accuracy"] for each in results]
    assert max(accuracies) - min(accuracies) <= 0.01


def test_a_message_names_flags_to_the_command_line_and_arguments_to_python(tmp_path):
    perceptron().save(tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", **labelled())
    assert "as in --lora 8." in command("train", "m.onnx", "data.npz", "--lora-targets", "first", cwd=tmp_path).stderr
    with pytest.raises(bd.InputError, match=r"as in lora=8\."):
        bd.prepare(tmp_path / "m.onnx", tmp_path / "data.npz", lora_targets="first")


def test_a_plans_page_does_not_replace_the_model(folder):
    done = command("plan", "m.onnx", "--shape", "x=4x5", "--html", "m.onnx", cwd=folder)
    assert "a file that this job needs" in done.stderr
    assert bd.load(folder / "m.onnx").parameters
