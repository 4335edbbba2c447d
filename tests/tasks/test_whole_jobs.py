"""Whole jobs on small models: text, tables and images."""

import gc
import json
import signal
import subprocess
import sys
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import benday as bd
from benday.data.collation.texts import choose_length_buckets
from support.helpers import assert_same, command, perceptron, result_of, run_onnxruntime
from support.sample_files import image_model, measurements, read_csv, write_csv
from support.text_models import WORDS, reviews, save_tokenizer, transformer


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "onnx").mkdir()
    transformer().save(tmp_path / "onnx/encoder.onnx")
    transformer(causal=True).save(tmp_path / "decoder.onnx")
    save_tokenizer(tmp_path / "tokenizer.json")
    write_csv(tmp_path / "reviews.csv", ["Text", "Label"], reviews(200))
    (tmp_path / "notes.txt").write_text("the film was very great and fun\n" * 200)
    return tmp_path


def test_classify_then_run_with_nothing_else(folder):
    result = result_of(
        "train", "onnx/encoder.onnx", "reviews.csv", "--task", "classify", "--lr", 0.02, "-o", "tuned.onnx", cwd=folder
    )
    assert result["steps"] >= 100
    assert result["validation"]["accuracy"] == 1
    assert (
        ElementTree.parse(folder / result["curve"]).findall(".//{*}polyline")[0].get("points").count(",")
        == result["steps"]
    )
    (folder / "tokenizer.json").unlink()
    new = reviews(40, seed=1)
    write_csv(folder / "new.csv", ["id", "text"], [[f"={number}", text] for number, (text, _) in enumerate(new)])
    result_of("run", "tuned.onnx", "new.csv", "-o", "predictions.csv", cwd=folder)
    rows = read_csv(folder / "predictions.csv")
    assert [(row["id"], row["prediction"]) for row in rows] == [(f"'={n}", label) for n, (_, label) in enumerate(new)]

    ids = np.array([[2, *map(WORDS.index, new[0][0].split()), 3]])  # with no padding, which must not matter
    logits = run_onnxruntime(
        folder / "tuned.onnx", {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    )["logits"][0]
    assert float(rows[0]["score_good"]) == pytest.approx(1 / (1 + np.exp(logits[0] - logits[1])), rel=1e-3)


@pytest.mark.parametrize(("classes", "is_new"), [(2, False), (5, True)])
def test_a_head_is_replaced_only_if_its_count_differs(classes, is_new, folder):
    job = bd.prepare(transformer(head=classes), folder / "reviews.csv", tokenizer=folder, lora=2)
    assert job.labels == ["bad", "good"]
    assert [name for name in job.model.parameters if "lora" not in name] == [
        f"{'head' if is_new else 'classifier'}.{each}" for each in ("weight", "bias")
    ]
    assert ("classifier.weight" in job.model.arrays) != is_new
    assert bd.Trainer(job.model, job.loss, outputs=["logits"]).step(next(job.batches(8)))["logits"].shape == (8, 2)


def test_the_loaded_weights_are_freed_once_the_trainer_has_its_own(folder):
    gc.disable()
    try:
        job = bd.prepare(folder / "onnx/encoder.onnx", folder / "reviews.csv")
        loaded = weakref.ref(job.model.arrays["position_embeddings.weight"])
        trainer = bd.Trainer(job.model, job.loss)
        del job
        assert loaded() is None and trainer.parameters["position_embeddings.weight"].any()
    finally:
        gc.enable()


def test_a_published_order_of_labels_is_kept(folder):
    transformer(head=2).save(folder / "m.onnx")
    (folder / "config.json").write_text(json.dumps({"id2label": {"0": "GOOD", "1": "BAD"}}))
    assert bd.prepare(folder / "m.onnx", folder / "reviews.csv").labels == ["GOOD", "BAD"]


@pytest.mark.parametrize(
    ("model", "task", "prompt"),
    [("decoder.onnx", "lm", "the film"), ("onnx/encoder.onnx", "masked-lm", "the [MASK] was")],
)
def test_language_models(model, task, prompt, folder):
    job = bd.prepare(
        folder / model,
        folder / "notes.txt",
        task=task,
        validation=folder / "notes.txt",
        lora=4 if task == "masked-lm" else None,
        max_length=16,
    )
    batch = next(job.batches(4))
    for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
        assert ids[mask == 1][[0, -1]].tolist() == [2, 3]
        assert not ids[mask == 0].any() and mask.tolist() == sorted(mask, reverse=True)
    result = bd.finetune(job, folder / "tuned.onnx", lr=0.03, steps=60)
    assert result["validation"]["perplexity"] < 0.7 * result["validation_before"]["perplexity"]
    assert result["validation"]["perplexity"] == pytest.approx(np.exp(result["validation"]["loss"]))
    (folder / "prompts.txt").write_text(prompt)
    assert bd.predict(folder / "tuned.onnx", folder / "prompts.txt")["prediction"][0] in (
        ["was"] if task == "lm" else WORDS[5:]
    )
    assert not [name for name in bd.load(folder / "tuned.onnx").parameters if "lora" in name]


def test_masking_scores_only_real_words(folder):
    job = bd.prepare(folder / "onnx/encoder.onnx", folder / "reviews.csv", task="masked-lm")
    batch = next(job.batches(180))
    scored = batch["labels"] != -100
    assert scored.any(1).all()
    assert batch["labels"][scored].min() > 4
    assert 0.7 < (batch["input_ids"][scored] == 4).mean() < 0.9


def test_a_model_that_sees_ahead_is_no_language_model(folder):
    job = bd.prepare(folder / "onnx/encoder.onnx", folder / "notes.txt", task="lm")
    with pytest.raises(bd.ModelError, match="not causal"):
        bd.finetune(job, folder / "tuned.onnx")


def test_batches_have_few_shapes_little_padding_and_every_row(folder):
    lengths = np.random.default_rng(0).gamma(4, 7, 5000).astype(int) + 1
    edges = choose_length_buckets(lengths, passes=1)
    assert len(edges) <= 8
    assert lengths.sum() / np.take(edges, np.searchsorted(edges, lengths)).sum() > 0.8
    job = bd.prepare(
        folder / "onnx/encoder.onnx", write_csv(folder / "many.csv", ["text", "label"], reviews(5000)), validation=0
    )
    batches = list(job.batches(16))
    assert 1 < len({batch["input_ids"].shape[1] for batch in batches}) <= 4
    assert sum(batch["attention_mask"].sum() for batch in batches) == sum(
        len(text.split()) + 2 for text, _ in reviews(5000)
    )


def test_cut_off_text_is_counted(folder):
    longer = sum(len(text.split()) > 8 for text, _ in reviews(200))
    notes = bd.prepare(folder / "onnx/encoder.onnx", folder / "reviews.csv", max_length=10).notes
    assert f"Cut off {longer} of 200 texts at 10 tokens (max_length)." in notes


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_a_table_of_numbers_with_default_settings(task, tmp_path):
    labels = (
        (lambda x: np.array(["u", "v", "w"])[x[:, :3].argmax(1)])
        if task == "classify"
        else (lambda x: 5000 + 900.5 * x[:, 1])
    )
    path, x = measurements(tmp_path / "data.csv", labels)
    bd.finetune(bd.prepare(perceptron(), path), tmp_path / "tuned.onnx")
    found = bd.predict(tmp_path / "tuned.onnx", write_csv(tmp_path / "new.csv", [*"EDCBA"], x[:, ::-1]))["prediction"]
    assert np.mean(found == labels(x)) > 0.93 if task == "classify" else np.std(found - labels(x)) < 90


def test_the_best_epoch_is_kept_and_biases_do_not_decay(tmp_path):
    path, _ = measurements(tmp_path / "noise.csv", lambda x: np.random.default_rng(0).normal(size=len(x)))
    job = bd.prepare(perceptron(hidden=64, classes=1), path, validation=0.5)
    result = bd.finetune(job, tmp_path / "tuned.onnx", epochs=60)
    assert result["best_step"] < result["steps"] / 2
    again = bd.Trainer(bd.load(tmp_path / "tuned.onnx"), job.loss).evaluate(next(job.batches(99, held_out=True)))
    assert again["loss"] == pytest.approx(result["validation"]["loss"], rel=1e-5)

    bd.finetune(job, tmp_path / "decayed.onnx", steps=1, lr=1e-9, optimizer=bd.AdamW(weight_decay=5e8))
    for name, array in bd.load(tmp_path / "decayed.onnx").parameters.items():
        np.testing.assert_allclose(array, job.model.parameters[name] * (1 if "bias" in name else 0.5), atol=1e-6)


@pytest.mark.slow
def test_an_interrupted_task_resumes_to_the_same_best_weights(tmp_path):
    perceptron(hidden=64, classes=1).save(tmp_path / "m.onnx")
    measurements(tmp_path / "noise.csv", lambda x: np.random.default_rng(0).normal(size=len(x)))
    line = ["train", "m.onnx", "noise.csv", "--epochs", "600"]
    whole = result_of(*line, "-o", "whole.onnx", cwd=tmp_path)
    line += ["-o", "resumed.onnx", "--checkpoint", "state"]
    with subprocess.Popen(
        [sys.executable, "-m", "benday", *line], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        next(text for text in process.stderr if text.startswith("Epoch"))
        process.send_signal(signal.SIGTERM)
        process.stderr.read()
    assert result_of(*line, cwd=tmp_path)["validation"] == whole["validation"]
    assert_same(*(bd.load(tmp_path / f"{each}.onnx").parameters for each in ("whole", "resumed")))


@pytest.mark.parametrize("shape", ["n,3,h,w", "6,3,8,8"])
def test_images(shape, photos, tmp_path):
    image_model(shape).save(tmp_path / "m.onnx")
    options = ["--image-size", 8, "--lr", 0.02, "--memory-limit", "1GiB"]
    assert (
        result_of("train", "m.onnx", "photos", *options, "-o", "tuned.onnx", cwd=tmp_path)["validation"]["accuracy"]
        == 1
    )
    result_of("run", "tuned.onnx", "photos", "-o", "p.csv", cwd=tmp_path)
    rows = read_csv(tmp_path / "p.csv")
    assert (
        [row["prediction"] for row in rows]
        == [row["file"].split("/")[0] for row in rows]
        == ["'=green"] * 20 + ["red"] * 20
    )


def test_rotation_greyscale_depth_and_transparency(photos, tmp_path):
    settings = {"size": {"height": 4, "width": 6}, "image_mean": 0.5, "image_std": [0.5] * 3, "resample": 0}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    image_model().save(tmp_path / "m.onnx")
    read = bd.prepare(tmp_path / "m.onnx", photos)._setup.task.task_config.image.pixels
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    grey[0, 0], exif = 255, Image.Exif()
    exif[0x0112] = 6
    clear = np.dstack([np.where(grey == 255, 0, grey), np.where(grey == 255, 0, 255)]).astype(np.uint8)
    forms = [(grey, {}), (np.rot90(grey), {"exif": exif}), (grey.astype(np.uint16) * 257, {}), (clear, {})]
    for pixels, options in forms:
        Image.fromarray(pixels).save(tmp_path / "one.png", **options)
        np.testing.assert_allclose(read(tmp_path / "one.png"), np.stack([grey / 127.5 - 1] * 3), atol=1e-6)


def test_a_bad_image_is_named_before_training(photos, tmp_path):
    image_model().save(tmp_path / "m.onnx")
    (photos / "red/0.png").write_bytes((photos / "red/0.png").read_bytes()[:200])
    done = command("train", "m.onnx", "photos", "-o", "tuned.onnx", cwd=tmp_path)
    assert (done.returncode, "red/0.png" in done.stderr, "Training" in done.stderr) == (2, True, False)


def test_arrays_with_a_task_get_a_head_and_the_other_inputs(folder):
    ids = np.random.default_rng(0).integers(5, 19, (30, 6))
    np.savez(folder / "ids.npz", input_ids=ids, labels=ids[:, 0] % 3 * 5)
    job = bd.prepare(transformer(), folder / "ids.npz", task="classify")
    assert job.labels == ["0", "5", "10"]
    assert bd.finetune(job, folder / "tuned.onnx", steps=2)["steps"] == 2
    assert set(bd.predict(folder / "tuned.onnx", folder / "ids.npz")["prediction"]) <= set(job.labels)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([("the film", "good")] * 3, {}, "at least two classes"),
        ([("the film", f"take {n}") for n in range(30)], {}, "not classes"),
        (reviews(9), {"validation": "reviews.csv", "task": "regress"}, "line 2 .* not a number"),
        ([("fun", "a"), ("dull", "b")], {"validation": "reviews.csv"}, r"'bad' \(line 2 .* not in the training data"),
        (reviews(9), {"max_length": 99}, "at most 24 tokens"),
        (reviews(9), {"tokenizer": "notes.txt"}, "tokenizer cannot be read"),
        (reviews(9), {"task": "clasify"}, "'classify'"),
    ],
)
def test_refusals(rows, options, message, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(bd.InputError, match=message):
        bd.prepare("onnx/encoder.onnx", write_csv(folder / "bad.csv", ["text", "label"], rows), **options)
