"""CLIP and SigLIP under the task embed."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import benday as bd
from benday.tasks.kinds.embed_images import first_ranks
from support.checkpoints import sketch
from support.helpers import result_of
from support.sample_files import lines, write_csv
from support.vision import COLOURS, DUAL_MODELS, captions, coloured, recorded, write_model
from support.vision_jobs import changes_after_steps, first_batch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", DUAL_MODELS)
def test_logits_and_loss_are_those_of_transformers(name):
    job, batch = first_batch(write_model(name), captions())
    results = bd.Trainer(job.model, job.loss).evaluate(batch)
    np.testing.assert_allclose(results["logits_per_image"], recorded()[name]["logits"], atol=1e-5)
    assert results["loss"] == pytest.approx(recorded()[name]["loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", DUAL_MODELS)
def test_two_steps_change_the_weights_as_in_transformers(name):
    changes = changes_after_steps(write_model(name), captions())
    found, expected = [sketch(own, changes[own]) for own in sorted(changes)], recorded()[name]["whole"]
    assert np.linalg.norm(np.subtract(found, expected)) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", DUAL_MODELS)
def test_rows_that_share_a_text_or_an_image_are_no_negatives(name):
    rows = captions()
    rows[1]["text"], rows[3]["image"] = rows[0]["text"], rows[2]["image"]
    job, batch = first_batch(write_model(name), rows)
    results = bd.Trainer(job.model, job.loss).evaluate(batch)
    logits, is_own = results["logits_per_image"].astype(float), np.eye(4, dtype=bool)
    counts = is_own | (np.arange(4)[:, None] // 2 != np.arange(4) // 2)
    if name == "siglip":
        expected = np.logaddexp(0, np.where(is_own, -logits, logits))[counts].sum() / 4
    else:
        sums = [np.log((np.exp(logits) * counts).sum(axis)) for axis in (0, 1)]
        expected = np.mean(sums - np.diag(logits))
    assert results["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_query_is_right_if_any_of_its_candidates_comes_first():
    queries, candidates = np.array([[1, 0], [1, 0], [0.9, 0.1]]), np.array([[0, 1], [1, 0], [0.5, 0.5]])
    assert first_ranks(queries, candidates, np.array([[0, 0], [0, 1], [1, 2]])).tolist() == [1, 1, 2]


@pytest.mark.parametrize("form", ["csv", "folder", "parquet", "lists"])
def test_each_form_of_the_data_gives_the_same_batch(form):
    rows = [(path, text) for path, colour in coloured(3, "set") for text in (colour, f"a {colour}")]
    write_csv(Path("a.csv"), ["Photo", "Caption"], rows)
    write_csv(Path("set/metadata.csv"), ["file_name", "text"], [(Path(path).name, text) for path, text in rows])
    files = [{"image": {"bytes": Path(path).read_bytes(), "path": None}, "text": text} for path, text in rows]
    pd.DataFrame(files).astype({"text": object}).to_parquet("a.parquet")
    lines({"image": path, "captions": [text, f"a {text}"]} for path, text in rows[::2])
    _, expected = first_batch(write_model("clip"), [{"image": path, "text": text} for path, text in rows])
    _, found = first_batch("m", {"csv": "a.csv", "folder": "set", "parquet": "a.parquet", "lists": "a.jsonl"}[form])
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("set", {}, "has images without texts"),
        ([{"text": "a", "positive": "b"}], {}, "no column of images"),
        ([{"image": "set/set0.png", "label": "a"}], {}, "no column 'text'"),
        ([{"image": "set/set0.png", "text": ""}], {}, "is empty"),
        (None, {"task": "classify"}, "only under"),
        (None, {"matryoshka": "4"}, "not for a model of images and texts"),
        (None, {"teacher": "m"}, "not for a model of images and texts"),
        (None, {"image_size": 24}, "takes images of 12 x 12"),
        (None, {"train_vision": True}, "is for the task chat"),
    ],
)
def test_what_cannot_be_learned_is_refused(data, options, message):
    coloured(2, "set")
    with pytest.raises(bd.Error, match=message):
        bd.prepare(write_model("siglip"), data or captions(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), [("clip", ["--augment", "flip"]), ("siglip", ["--lora", 4])])
def test_a_model_learns_which_text_fits_and_every_format_says_the_same(name, flags):
    write_csv(Path("a.csv"), ["image", "text"], coloured(60, "set"))
    write_csv(Path("new.csv"), ["image", "text"], new := coloured(9, "new"))
    flags = [*flags, "--validation", "new.csv", "--steps", 100, "--lr", 0.003, "--precision", "float32"]
    result = result_of("train", write_model(name), "a.csv", "-o", "tuned", *flags, cwd=".")
    assert result["validation_before"]["recall_at_1"] < 0.9 and result["validation"]["recall_at_1"] == 1
    bd.export("tuned", "tuned.onnx")
    for model in ("tuned", "tuned.onnx"):
        assert bd.evaluate(model, "new.csv") == pytest.approx(result["validation"], rel=1e-3)
        texts, images = (bd.predict(model, data)["embeddings"] for data in (list(COLOURS), [path for path, _ in new]))
        assert np.argmax(np.inner(images, texts), 1).tolist() == [0, 1, 2] * 3

    result_of("run", "tuned", "new.csv", "-o", "pairs.jsonl", cwd=".")
    first = json.loads(Path("pairs.jsonl").read_text().splitlines()[0])
    assert first["similarity"] == pytest.approx(np.inner(images[0], texts[0]), rel=1e-4)
    result_of("run", "tuned", "new", "-o", "vectors.npz", cwd=".")
    np.testing.assert_allclose(np.load("vectors.npz")["image_embeds"], images, atol=1e-5)
