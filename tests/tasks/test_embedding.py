"""Jobs that learn a vector for each text."""

from pathlib import Path

import numpy as np
import pytest

import benday as bd
from support.helpers import result_of
from support.sample_files import write_csv
from support.text_models import (
    WORDS,
    checkpoint,
    reviews,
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


# Vectors


def test_a_text_may_be_longer_than_all_on_the_other_side_of_the_split():
    rows = [[" ".join(["very"] * (n + 1)), WORDS[5 + n]] for n in range(10)]
    job = bd.prepare("encoder.onnx", write_csv(Path("a.csv"), ["anchor", "positive"], rows), task="embed")
    assert bd.finetune(job, "out.onnx", steps=1)["steps"] == 1
    assert [sum(len(each["input_ids"]) for each in job.batches(9, held_out=side)) for side in (False, True)] == [18, 2]


@pytest.mark.parametrize("last", ["negative", "score"])
def test_the_losses_of_vectors(last):
    texts = [text for text, _ in reviews(12)]
    rows = [[texts[n], texts[n + 4], texts[n + 8] if last == "negative" else [3, 0, 5, 3][n]] for n in range(4)]
    rows[3][1] = rows[0][1]
    data = write_csv(Path("a.csv"), ["anchor", "positive", last], rows)
    job = bd.prepare("encoder.onnx", data, task="embed", validation=data)
    results = bd.Trainer(job.model, job.loss).evaluate(next(job.batches(4, held_out=True)))
    first, *others = results["sentence_embedding"].astype(float).reshape(4, -1, 16).transpose(1, 0, 2)
    if last == "negative":
        scores = 20 * first @ np.concatenate(others).T
        scores[[0, 3], [3, 0]] = -np.inf
        expected = np.mean(np.logaddexp.reduce(scores, axis=1) - scores.diagonal())
    else:
        cosines = 20 * (first * others[0]).sum(1)
        expected = np.log(
            1 + sum(np.exp(cosines[low] - cosines[high]) for low, high in [(1, 0), (1, 2), (1, 3), (0, 2), (3, 2)])
        )
    assert results["loss"] == pytest.approx(expected, rel=1e-4)


@SLOW
@pytest.mark.parametrize("format", ["onnx", "transformers"])
def test_vectors_are_learned_and_written(format):
    pairs = [[f"the {WORDS[5 + n]}", f"very {WORDS[11 + n]}"] for n in range(6)]
    data = write_csv(Path("a.csv"), ["anchor", "positive"], pairs)
    model = "encoder.onnx" if format == "onnx" else checkpoint("BertForMaskedLM")
    result = bd.finetune(
        bd.prepare(model, data, task="embed", validation=data), "out", lr=0.01, epochs=60, format=format
    )
    assert result["validation_before"]["recall_at_1"] < result["validation"]["recall_at_1"] == 1
    assert bd.evaluate("out", data)["mrr"] == 1
    Path("a.txt").write_text("\n".join(each for pair in pairs for each in pair))
    for source, is_tuned in (("out", True), (model, False)):
        result_of("run", source, "a.txt", "-o", "vectors.npz", cwd=".")
        vectors = np.load("vectors.npz")["embeddings"]
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), np.ones(12), 1e-5)
        assert ((vectors[::2] @ vectors[1::2].T).argmax(1).tolist() == list(range(6))) == is_tuned


def test_a_third_column_of_text_has_the_negatives():
    rows = [(text, f"very {text}", f"the {text}") for text, _ in reviews(8)]
    lists = [{"query": anchor, "pos": [positive], "neg": [negative, "film"]} for anchor, positive, negative in rows]
    write_csv(Path("plain.csv"), ["anchor", "positive", "negative"], rows)
    plain = bd.prepare("encoder.onnx", "plain.csv", task="embed")
    named = bd.prepare("encoder.onnx", lists, task="embed", text=["query", "pos.0", "neg.0"])
    np.testing.assert_equal(next(named.batches(4)), next(plain.batches(4)))
    whole_lists = bd.prepare("encoder.onnx", lists, task="embed", text=["query", "pos"])
    assert len(next(whole_lists.batches(4))["input_ids"]) == 4 * 4  # the column "neg" is found by its name


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    ("format", "last"), [("onnx", "wrong"), ("onnx", "likeness"), pytest.param("transformers", "wrong", marks=SLOW)]
)
def test_evaluate_reads_the_columns_that_were_tuned_on(format, last):
    texts, is_scored = [text for text, _ in reviews(16)], last == "likeness"
    rows = [[texts[n], texts[n + 4], n if is_scored else texts[n + 8]] for n in range(4)]
    usual = write_csv(Path("usual.csv"), ["text", "text_pair", "score" if is_scored else "negative"], rows)
    with_decoys = [[*row, texts[12 + n]] for n, row in enumerate(rows)]
    own = write_csv(Path("own.csv"), ["title", "text", last, "positive"], with_decoys)
    named = {"text": ["title", "text"], "label": last} if is_scored else {"text": ["title", "text", last]}
    model = "encoder.onnx" if format == "onnx" else checkpoint("BertForMaskedLM")
    bd.finetune(bd.prepare(model, own, task="embed", validation=0, **named), "out", steps=1, format=format)
    assert bd.evaluate("out", own) == bd.evaluate("out", own, **named) == bd.evaluate("out", usual)
