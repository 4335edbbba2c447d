"""Jobs on tables of numbers: which head they get, which columns they take, and what they write."""

import json

import numpy as np
import pytest

import benday as bd
from support.helpers import command, normal, parse, perceptron, run_onnxruntime
from support.sample_files import measurements, read_csv, write_csv


def ending_in(op_type, outputs=1):
    b = bd.Builder(perceptron(classes=outputs))
    model = b.build(getattr(b.op, op_type)(b["logits"], name="y"))
    assert list(model.outputs) == ["y"]
    return model


def is_replaced(job):
    return any(note.startswith("Replaced") for note in job.notes)


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "spread"), [(3e5, 5e4), (0, 5e4), (0, 1e12), (0, 1e-4), (0.5, 1.5)])
def test_regression_works_at_any_scale(mean, spread, tmp_path):
    path, x = measurements(tmp_path / "data.csv", lambda x: mean + spread * x[:, 1].astype(float))
    job = bd.prepare(ending_in("Identity"), path, task="regress")
    assert is_replaced(job) == (spread != 1.5)
    assert bd.finetune(job, tmp_path / "tuned.onnx")["validation"]["rmse"] < 0.15 * spread
    found = run_onnxruntime(tmp_path / "tuned.onnx", {"x": x})["y"][:, 0]
    assert np.sqrt(np.mean((found - mean - spread * x[:, 1]) ** 2)) < 0.15 * spread


@pytest.mark.slow
def test_a_tuned_regressor_is_tuned_again(tmp_path):
    path, _ = measurements(tmp_path / "prices.csv", lambda x: 3e5 + 5e4 * x[:, 1])
    bd.finetune(bd.prepare(perceptron(), path, task="regress"), tmp_path / "tuned.onnx")
    assert not is_replaced(bd.prepare(tmp_path / "tuned.onnx", path))
    path, _ = measurements(tmp_path / "signs.csv", lambda x: np.where(x[:, 1] > 0, "high", "low"))
    job = bd.prepare(tmp_path / "tuned.onnx", path, task="classify")
    assert sorted(array.shape for array in job.model.parameters.values()) == [(2,), (5, 7), (7,), (7, 2)]
    assert bd.finetune(job, tmp_path / "again.onnx")["validation"]["accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 100])
def test_a_sigmoid_stays_only_for_labels_that_it_can_give(scale, tmp_path):
    path, x = measurements(tmp_path / "data.csv", lambda x: scale / (1 + np.exp(-x[:, 1])))
    job = bd.prepare(ending_in("Sigmoid"), path)
    assert is_replaced(job) == (scale > 1)
    bd.finetune(job, tmp_path / "tuned.onnx")
    (found,) = run_onnxruntime(tmp_path / "tuned.onnx", {"x": x}).values()
    np.testing.assert_allclose(found[:, 0], scale / (1 + np.exp(-x[:, 1])), atol=0.1 * scale)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Sigmoid"])
def test_classes_are_scored_before_they_are_squashed(op_type, tmp_path):
    path, _ = measurements(tmp_path / "data.csv", lambda x: x[:, :3].argmax(1))
    assert bd.prepare(ending_in(op_type, 3), path).loss.tensor == "logits"


def test_a_task_takes_only_losses_that_suit_it(tmp_path):
    path, _ = measurements(tmp_path / "data.csv", lambda x: x[:, 1])
    result = bd.finetune(bd.prepare(perceptron(), path, loss="L1"), tmp_path / "tuned.onnx", steps=2)
    assert result["validation"]["loss"] == pytest.approx(result["validation"]["mae"], rel=1e-5)
    with pytest.raises(bd.InputError, match="mse or l1, not 'nll'"):
        bd.prepare(perceptron(), path, loss="nll")


def test_a_new_head_trains_whatever_else_is_chosen(tmp_path):
    job = bd.prepare(perceptron(), measurements(tmp_path / "data.csv", lambda x: x[:, 1] > 0)[0])
    bd.finetune(job, tmp_path / "tuned.onnx", steps=2, trainable="first.bias")
    tuned = bd.load(tmp_path / "tuned.onnx").arrays
    changed = {name for name, array in job.model.parameters.items() if (array != tuned[name]).any()}
    assert changed == {"first.bias", "head.weight", "head.bias"}


def test_an_id_is_never_a_feature(tmp_path):
    path = write_csv(tmp_path / "a.csv", ["ID", *"abcd", "label"], [[n, *normal(4), n % 3] for n in range(9)])
    with pytest.raises(bd.InputError, match=r"takes 5 numbers.* has 4.* another name"):
        bd.prepare(perceptron(), path)


def test_tuning_again_takes_the_same_columns_or_wholly_new_ones(tmp_path):
    path, x = measurements(tmp_path / "data.csv", lambda x: x[:, :3].argmax(1))
    bd.finetune(bd.prepare(perceptron(), path), tmp_path / "tuned.onnx", steps=1)

    def features(names):
        other = write_csv(tmp_path / "other.csv", [*names, "label"], [[*x[0], n % 3] for n in range(3)])
        return next(bd.prepare(tmp_path / "tuned.onnx", other).batches(1))["x"][0]

    np.testing.assert_array_equal(features("edcba"), x[0, ::-1])
    np.testing.assert_array_equal(features("vwxyz"), x[0])
    with pytest.raises(bd.InputError, match="no column 'e'"):
        features("abcdz")


def test_many_whole_numbers_are_classes_only_if_they_count_up(tmp_path):
    path, _ = measurements(tmp_path / "data.csv", lambda x: np.arange(len(x)) % 30)
    assert len(bd.prepare(perceptron(), path).labels) == 30
    path, _ = measurements(tmp_path / "ages.csv", lambda x: np.arange(len(x)) % 30 + 18)
    with pytest.raises(bd.InputError, match="task='classify' or task='regress'"):
        bd.prepare(perceptron(), path)


@pytest.mark.parametrize("seed", range(3))
def test_each_class_is_held_out_in_proportion(seed, tmp_path):
    path, _ = measurements(tmp_path / "data.csv", lambda _: np.repeat([0, 1, 2, 3], [119, 20, 10, 1]))
    held_out = next(bd.prepare(perceptron(), path, seed=seed).batches(99, held_out=True))
    assert np.bincount(held_out["labels"], minlength=4).tolist() == [12, 2, 1, 0]


@pytest.fixture
def tuned(tmp_path):
    path, _ = measurements(tmp_path / "data.csv", lambda x: x[:, :3].argmax(1))
    bd.finetune(bd.prepare(perceptron(), path), tmp_path / "tuned.onnx", steps=1)
    return tmp_path


def test_predictions_repeat_every_column_of_the_input(tuned):
    record = dict.fromkeys("abcde", 0.123456789) | {"id": 7, "tags": ["é", 1], "seen": True, "note": None, "zip": "007"}
    (tuned / "new.jsonl").write_text(json.dumps(record))
    write_csv(tuned / "new.csv", [*"abcde", "note", "note", "prediction"], [[*range(5), "first", "second", "third"]])
    for name in ("new.jsonl", "new.csv"):
        assert command("run", "tuned.onnx", name, "-o", f"out.{name}", cwd=tuned).returncode == 0
    assert json.dumps(json.loads((tuned / "out.new.jsonl").read_text())).startswith(json.dumps(record)[:-1])
    assert list(read_csv(tuned / "out.new.csv")[0].values())[5:8] == ["first", "second", "third"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train tuned.onnx data.csv -o ./data.csv", "would replace"),
        ("train tuned.onnx other.csv --validation data.csv -o data.csv", "would replace"),
        ("run tuned.onnx data.csv -o data.csv", "would replace"),
        ("run tuned.onnx data.csv -o out.xlsx", ".csv, .tsv, .jsonl or .npz"),
    ],
)
def test_an_output_that_would_lose_data_or_mislead_is_refused(line, message, tuned):
    before = {path: path.read_bytes() for path in tuned.iterdir()}
    done = command(*line.split(), cwd=tuned)
    assert (done.returncode, message in " ".join(done.stderr.split())) == (2, True)
    assert {path: path.read_bytes() for path in tuned.iterdir()} == before


def test_a_table_cannot_validate_arrays_that_have_no_task(tmp_path):
    np.savez(tmp_path / "data.npz", x=normal(9, 5), labels=np.arange(9) % 3)
    path, _ = measurements(tmp_path / "held.csv", lambda x: 1 + (x[:, 1] > 0))
    with pytest.raises(bd.InputError, match="task"):
        bd.prepare(perceptron(), tmp_path / "data.npz", validation=path)


def test_a_label_that_is_chosen_among_nan_scores_is_no_prediction(tmp_path):
    model = parse(
        "(float[n,2] x) => (int64[n] y) { s = Sqrt(x) \n c = ArgMax<axis=1, keepdims=0>(s) \n y = Identity(c) }"
    )
    assert bd.predict(bd.load(model), write_csv(tmp_path / "a.csv", "ab", [[1, 2]]))["prediction"] == [1]
    with pytest.raises(bd.NonFiniteError, match="row 2"):
        bd.predict(bd.load(model), write_csv(tmp_path / "a.csv", "ab", [[1, 2], [-1, 2]]))


def test_a_validation_file_may_have_a_number_for_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("a.csv", 20), ("2024", 7), ("0", 7)):
        write_csv(tmp_path / name, [*"abcde", "label"], ([*row, n % 3] for n, row in enumerate(normal(rows, 5))))
    job = bd.prepare(perceptron(), "a.csv", task="classify", validation="2024")
    assert len(next(job.batches(99, held_out=True))["labels"]) == 7
    with pytest.raises(bd.InputError, match="a share and a file"):
        bd.prepare(perceptron(), "a.csv", task="classify", validation="0")
