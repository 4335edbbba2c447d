"""Rare classes, patience, and the figures by which a result is judged."""

from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.tasks.metrics.logit_adjustment import balancing_offsets
from support.helpers import assert_same, command, normal, perceptron, result_of, train
from support.sample_files import write_csv
from support.text_models import (
    save_tokenizer,
    transformer,
)

SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Cut off")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")


def skewed(path="a.csv", rows=200):
    x = normal(rows, 5)
    return write_csv(Path(path), [*"abcde", "label"], ([*row, "rare" if row[0] > 1.4 else "usual"] for row in x))


# Results


def test_rare_classes_get_weights_and_evaluate_repeats_the_held_out_figures():
    job = bd.prepare(perceptron(), skewed(), validation=skewed("b.csv", 90))
    counts = np.bincount(next(job.batches(200))["labels"])
    np.testing.assert_allclose(job.loss.weight * counts, counts.mean())
    batch, trainer = next(job.batches(7)), bd.Trainer(job.model, job.loss)
    results = trainer.evaluate(batch)
    losses = np.logaddexp.reduce(results["logits"], axis=1) - results["logits"][np.arange(7), batch["labels"]]
    assert results["loss"] == pytest.approx(np.mean(losses * job.loss.weight[batch["labels"]]), rel=1e-5)
    assert "class_weights=False" in job.notes[-1]
    assert bd.prepare(perceptron(), "a.csv", class_weights=False).loss.weight is None
    result = bd.finetune(job, "out.onnx", epochs=12)
    scores = [each["validation"] for each in result["history"]]
    assert result["validation"]["f1"] == max(each["f1"] for each in scores) > result["validation"]["baseline"]["f1"]
    assert [each["epoch"] for each in result["history"]] == list(range(1, 13))
    found = bd.evaluate("out.onnx", "b.csv")
    assert found == result["validation"] | {"loss": pytest.approx(result["validation"]["loss"])}
    predicted = bd.predict("out.onnx", "b.csv")
    chances = [predicted[f"score_{label}"][row] for row, label in enumerate(predicted["label"])]
    assert found["loss"] == pytest.approx(-np.log(chances).mean(), rel=1e-5)


def test_offsets_undo_a_bias_against_rare_classes():
    labels, weights = np.repeat([0, 1, 2], [4000, 400, 40]), np.array([1.0, 10, 100])
    fair = normal(len(labels), 3) + np.eye(3)[labels]  # these are the logits that are best if all classes count alike
    found = balancing_offsets(fair - 1.5 * np.log(weights), labels, weights)
    np.testing.assert_allclose(found, 1.5 * np.log(weights), rtol=0.05)
    assert not balancing_offsets(fair[:9], labels[:9], weights).any()


def test_a_model_that_knows_its_rare_rows_by_heart_is_written_with_a_fair_bias():
    def noisy(path, counts, seed):
        labels = np.repeat([0, 1], counts)
        x = normal(len(labels), 60, seed=seed) + 0.25 * labels[:, None]
        return write_csv(Path(path), [*range(60), "label"], ([*row, each] for row, each in zip(x, labels, strict=True)))

    perceptron(inputs=60, hidden=32, classes=2).save("m.onnx")
    noisy("a.csv", [300, 15], 1), noisy("b.csv", [100, 100], 2), noisy("c.csv", [200, 200], 3)
    line = "m.onnx a.csv --validation b.csv --checkpoint state --epochs 30"
    result, written = train(line), bd.load("out.onnx").parameters
    assert all(each["recall"] > 0.6 for each in bd.evaluate("out.onnx", "c.csv")["classes"].values())
    assert train(line)["validation"] == result["validation"]
    assert_same(bd.load("out.onnx").parameters, written)
    plain = train("m.onnx a.csv --validation 0 --epochs 30")
    assert plain["loss"] == result["loss"]  # training never sees the validation rows
    assert bd.evaluate("out.onnx", "c.csv")["classes"]["1"]["recall"] < 0.4


def test_patience_ends_a_run_that_gets_no_better_and_long_epochs_are_scored_within(monkeypatch):
    bd.finetune(bd.prepare(perceptron(), skewed()), "first.onnx", epochs=2)
    monkeypatch.setattr("benday.loop.run.FEWEST_STEPS_BETWEEN_SCORES", 20)
    result = bd.finetune(bd.prepare("first.onnx", "a.csv", validation=0.02), "out.onnx", batch_size=2, lr=0, patience=2)
    assert [each["step"] for each in result["history"]] == [0, 25, 49, 74]
    assert (result["stopped_early"], result["steps"], result["best_step"]) == (True, 74, 25)
    assert "no better than before tuning" in result["cautions"][-1]
    with pytest.raises(bd.InputError, match="needs a validation set"):
        bd.finetune(bd.prepare("first.onnx", "a.csv", validation=0), "out.onnx", patience=2)


def test_a_regression_is_set_beside_the_mean_and_may_have_several_amounts():
    write_csv(Path("a.csv"), [*"abcde", "u", "v"], ([*row, row[0], 9 - row[1]] for row in normal(60, 5)))
    result = bd.finetune(
        bd.prepare(perceptron(), "a.csv", task="regress", label=["u", "v"], validation="a.csv"), "out.onnx", steps=150
    )
    found = bd.evaluate("out.onnx", "a.csv")
    assert found["rmse"] == pytest.approx(result["validation"]["loss"] ** 0.5, rel=1e-4)
    assert found["rmse"] < found["baseline"]["rmse"] / 2


@SLOW
def test_the_commands_say_when_a_model_is_no_better():
    perceptron().save("m.onnx")
    done = command(
        "train",
        "m.onnx",
        skewed(),
        "-o",
        "out.onnx",
        "--steps",
        9,
        "--lr",
        0.5,
        "--no-class-weights",
        "--frozen",
        "first",
    )
    assert ("The baseline is accuracy" in done.stdout, "as rare" in done.stdout) == (True, True)
    write_csv(Path("b.csv"), [*"abcde", "label"], [[0, 0, 0, 0, 0, "usual"], [0, 0, 0, 0, 0, "rare"]])
    assert "no better than always answering" in command("evaluate", "out.onnx", "b.csv").stdout
    assert result_of("evaluate", "out.onnx", "b.csv", cwd=".")["accuracy"] == 0.5
    assert "does not say what its task is" in command("evaluate", "m.onnx", "b.csv").stderr
