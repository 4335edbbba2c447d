"""Pairs of texts, and rerankers."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.data.processors.text import TextSettings
from support.sample_files import write_csv
from support.text_models import (
    WORDS,
    checkpoint,
    reviews,
    save_tokenizer,
    spelled,
    transformer,
    write_tokenizer,
)

SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Cut off")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")


# Pairs


def pair_tokenizer(path="tokenizer.json"):
    write_tokenizer(path, WORDS, WORDS[:5], "[UNK]", "[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1")


@pytest.mark.parametrize(
    ("header", "text"), [(("Sentence1", "Sentence2"), None), (("text", "text_pair"), None), (("p", "h"), ["p", "h"])]
)
def test_a_pair_has_the_templates_tokens_and_types(header, text):
    pair_tokenizer()
    write_csv(Path("a.csv"), [*header, "label"], [["the film", "was very very very dull", "x"], ["fun", "poor", "y"]])
    batch = next(
        bd.prepare("encoder.onnx", "a.csv", text=text, validation="a.csv", max_length=8).batches(2, held_out=True)
    )
    assert list(map(spelled, batch["input_ids"])) == [
        "[CLS] the film [SEP] was very very [SEP]",
        "[CLS] fun [SEP] poor [SEP] [PAD] [PAD] [PAD]",
    ]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0, 0]]


@pytest.mark.parametrize(("lengths", "kept"), [((9, 9), (2, 3)), ((9, 8), (3, 2)), ((1, 9), (1, 4)), ((4, 0), (4, 0))])
def test_the_longer_text_of_a_pair_is_cut_first(lengths, kept):
    pair_tokenizer()
    (row,), _, _ = TextSettings(Path("tokenizer.json").read_text(), 8).pair_rows(
        ["fun " * lengths[0]], ["dull " * lengths[1]]
    )
    assert (spelled(row).count("fun"), spelled(row).count("dull")) == kept


@SLOW
@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_a_rerankers_one_score_is_kept_for_the_class_that_it_favours(names):
    model = checkpoint("BertForSequenceClassification", id2label={"0": "LABEL_0"})
    arrays = load_file("m/model.safetensors")
    save_file(
        arrays | {key: arrays[key][:1] for key in ("classifier.weight", "classifier.bias")}, "m/model.safetensors"
    )
    pair_tokenizer("m/tokenizer.json")
    pairs = [[first, second] for (first, _), (second, _) in zip(reviews(20), reviews(20, 1), strict=True)]
    scores = np.array(bd.predict(model, write_csv(Path("a.csv"), ["text", "text_pair"], pairs))["prediction"])
    write_csv(
        Path("b.csv"),
        ["text", "text_pair", "label"],
        ([*pair, names[int(each > np.median(scores))]] for pair, each in zip(pairs, scores, strict=True)),
    )
    job = bd.prepare(model, "b.csv")
    assert job.labels == list(names)
    for output, format in (("out.onnx", "onnx"), ("out", "transformers")):
        bd.finetune(job, output, steps=1, lr=0, format=format)
        np.testing.assert_allclose(
            bd.predict(output, "a.csv")[f"score_{names[1]}"], 1 / (1 + np.exp(-scores)), atol=1e-5
        )
        with pytest.raises(bd.InputError, match="no column 'text_pair'"):
            bd.predict(output, write_csv(Path("c.csv"), ["text"], [["fun"]]))
