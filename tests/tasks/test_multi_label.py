"""Jobs with a set of labels for each row."""

from pathlib import Path

import numpy as np
import pytest

import benday as bd
from support.sample_files import lines, write_csv
from support.text_models import (
    checkpoint,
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


# Sets of labels


def with_flags(count=120):
    random = np.random.default_rng(0)
    return [[word for word in ("fun", "dull", "film") if random.random() < 0.5] for _ in range(count)]


@pytest.mark.parametrize("form", ["list", "bars", "printed", "columns"])
def test_each_form_of_a_set_of_labels(form):
    sets, label = with_flags(9), None
    cells = {"list": sets, "bars": [" | ".join(each).upper() for each in sets], "printed": list(map(str, sets))}
    if form == "columns":
        label = ["dull", "film", "fun"]
        data = write_csv(Path("a.csv"), ["text", *label], (["the", *(each in own for each in label)] for own in sets))
    else:
        data = lines({"text": "the", "label": each} for each in cells[form])
    job = bd.prepare("encoder.onnx", data, task="multi-label", label=label, validation=data)
    assert [each.lower() for each in job.labels] == ["dull", "film", "fun"]
    assert next(job.batches(9, held_out=True))["labels"].tolist() == [
        [each in own for each in ("dull", "film", "fun")] for own in sets
    ]


def test_labels_that_are_joined_by_commas_are_refused():
    with pytest.raises(bd.InputError, match=r"Put \| between"):
        bd.prepare(
            "encoder.onnx", lines({"text": "the", "label": each} for each in ("a", "b", "a, b")), task="multi-label"
        )


@SLOW
@pytest.mark.parametrize("format", ["onnx", "transformers"])
def test_sets_of_labels_are_learned(format):
    sets = with_flags()
    data, model = (
        lines({"text": " ".join(["the", *each]), "label": each} for each in sets),
        "encoder.onnx" if format == "onnx" else checkpoint("BertModel"),
    )
    job = bd.prepare(model, data, task="multi-label", validation=data)
    result = bd.finetune(job, "out", lr=0.02, epochs=25, format=format)
    assert (result["validation"]["f1"], result["cautions"], bd.evaluate("out", data)["accuracy"]) == (1, [], 1)
    assert bd.predict("out", data)["prediction"] == list(map(sorted, sets))
