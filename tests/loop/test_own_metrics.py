"""A user's metric is computed on the whole validation set, is reported with the task's, and may choose the step."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from support.checkpoints import write_recorded
from support.helpers import assert_same, labelled, perceptron
from support.sample_files import lines, measurements
from support.text_models import reviews, save_tokenizer


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    measurements(Path("data.csv"), lambda x: x[:, :3].argmax(1))
    return bd.prepare(perceptron(), "data.csv", validation=0.3)


def hits(logits, labels):
    return np.mean(logits.argmax(1) == labels)


def test_a_metric_is_in_the_result_the_callbacks_and_the_logs(job):
    reports = []
    result = bd.finetune(job, "out.onnx", steps=4, metrics={"hits": hits}, callbacks=[reports.append], log_dir="logs")
    last_logged = json.loads(Path("logs/metrics.jsonl").read_text().splitlines()[-1])
    for metrics in (result["validation"], reports[-1]["validation"], last_logged["validation"]):
        assert metrics["hits"] == result["validation"]["accuracy"]


def test_a_metric_gets_the_rows_in_their_order(job):
    rows, seen = labelled(40), []
    np.savez("data.npz", **rows)
    metrics = {"spy": lambda logits, labels: seen.append((logits, labels)) or 0}
    bd.finetune(bd.prepare(perceptron(), "data.npz", validation="data.npz"), "out.onnx", steps=1, metrics=metrics)
    np.testing.assert_array_equal(seen[-1][1], rows["labels"])
    np.testing.assert_allclose(seen[-1][0], bd.Runner(bd.load("out.onnx")).run(rows)["logits"], atol=1e-6)


@pytest.mark.slow
def test_a_metric_of_a_language_model_gets_the_ids_of_its_scored_tokens(job):
    write_recorded("m", "LlamaForCausalLM", pad_token_id=0, eos_token_id=3)
    save_tokenizer("m/tokenizer.json")
    data = lines([{"text": text} for text, _ in reviews(40)])
    metrics = {"hits": lambda predicted, labels: np.mean(np.concatenate(predicted) == np.concatenate(labels))}
    job = bd.prepare("m", data, task="lm", max_length=16, validation=0.3, lora=2)
    result = bd.finetune(job, "out", steps=20, lr=0.05, metrics=metrics)["validation"]
    assert result["hits"] == pytest.approx(result["accuracy"]) and result["hits"] > 0


@pytest.mark.parametrize(("direction", "best_step"), [("maximize", 8), ("minimize", 4)])
def test_a_metric_can_choose_the_best_step(job, direction, best_step):
    scores, options = iter([9, 1, 3, np.nan, 2]), {"optimizer": bd.AdamW(lr=lambda step: 0.01)}
    metrics = {"mine": lambda logits, labels: next(scores)}
    result = bd.finetune(job, "out.onnx", epochs=4, metrics=metrics, **{direction: "mine"}, **options)
    assert result["best_step"] == best_step
    bd.finetune(job, "short.onnx", steps=best_step, minimize="loss", **options)
    assert_same(bd.load("out.onnx").parameters, bd.load("short.onnx").parameters)


def test_a_run_resumes_only_with_the_metric_that_chose_its_best_step(job):
    bd.finetune(job, "out.onnx", steps=4, checkpoint="state", maximize="f1")
    with pytest.raises(bd.InputError, match="another metric for the best step"):
        bd.finetune(job, "out.onnx", steps=8, checkpoint="state", minimize="loss")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": [hits]}, "dict from names to functions"),
        ({"metrics": {"f1": hits}}, "another name"),
        ({"metrics": {"rows": lambda logits, labels: labels}}, "one number"),
        ({"maximize": "hits"}, "Choose one of loss, accuracy, f1"),
        ({"maximize": "f1", "minimize": "loss"}, "One metric"),
    ],
)
def test_a_mistake_shows_before_the_first_step(job, options, message):
    reports = []
    with pytest.raises(bd.InputError, match=message):
        bd.finetune(job, "out.onnx", callbacks=[reports.append], **options)
    assert not reports


def test_a_metric_needs_a_validation_set(job):
    with pytest.raises(bd.InputError, match="needs a validation set"):
        bd.finetune(bd.prepare(perceptron(), "data.csv", validation=0), "out.onnx", metrics={"hits": hits})
