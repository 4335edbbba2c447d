"""Hard negatives, prefixes, NDCG, and large batches by gradient caching."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.tasks.kinds.embed import _ndcg
from support import method_cases as cases
from support.method_cases import ROWS, TEXTS, rows_of
from support.text_models import checkpoint

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.write_files("negatives")


def first_batch(model, rows, **options):
    return next(bd.prepare(model, rows, task="embed", validation=0, **options).batches(ROWS))


def test_lists_of_negatives_are_read_as_columns_of_them():
    rows = rows_of("embed")
    lists = [{"query": x["anchor"], "pos": [x["positive"]], "neg": [x["negative_1"], x["negative_2"]]} for x in rows]
    np.testing.assert_equal(first_batch("m", lists), first_batch("m", rows))


def test_ndcg_discounts_by_rank_and_stops_at_ten():
    assert _ndcg(np.array([1, 2])) == 1
    assert _ndcg(np.array([3, 11])) == pytest.approx(0.5 / (1 + 1 / np.log2(3)))


@SLOW
@pytest.mark.parametrize("output", ["out", "out.onnx"])
def test_prefixes_are_written_and_are_the_default_from_then_on(output):
    rows, prefixes = rows_of("embed"), {"query_prefix": "the ", "document_prefix": "very "}
    result = bd.finetune(bd.prepare("m", rows, task="embed", validation=rows, **prefixes), output, steps=2)
    by_default, given = first_batch(output, rows), first_batch("m", rows, **prefixes)
    assert sorted(by_default["input_ids"].tolist()) == sorted(given["input_ids"].tolist())
    assert bd.evaluate(output, rows)["loss"] == pytest.approx(result["validation"]["loss"], rel=1e-4)
    if output == "out":
        prompts = json.loads(Path("out/config_sentence_transformers.json").read_text())["prompts"]
        assert (prompts["query"], prompts["document"]) == ("the ", "very ")


@SLOW
def test_cached_gradients_use_the_dropout_of_the_first_pass_in_a_parts_memory():
    """With another dropout in the second pass, the gradient would not be that of the loss."""
    rows = [{"anchor": TEXTS[n], "positive": TEXTS[n + 16]} for n in range(16)]
    model = checkpoint("BertModel", hidden_dropout_prob=0.3)
    job = bd.prepare(model, rows, task="embed", validation=0)
    batch, rate = next(job.batches(16)), 1e-4

    def loss_and_trainer(model):
        trainer = bd.Trainer(model, job.loss, bd.SGD(lr=rate), micro_batches=4)
        return float(trainer.step(batch)["loss"]), trainer

    before, trainer = loss_and_trainer(job.model)
    after = {name: trainer.parameters[name] for name in trainer.trainable}
    squared = sum(np.square(array - job.model.arrays[name], dtype=float).sum() for name, array in after.items())
    moved = loss_and_trainer(job.model.with_arrays(job.model.arrays | after))[0]
    assert before - moved == pytest.approx(squared / rate, rel=0.05)
    assert trainer.plan(batch).arena_bytes < bd.Trainer(job.model, job.loss).plan(batch).arena_bytes / 2


@pytest.mark.parametrize("sizes", ["0", "8,x", "64"])
def test_sizes_that_no_vector_has_are_refused(sizes):
    with pytest.raises(bd.InputError, match="matryoshka"):
        first_batch("m", rows_of("embed"), matryoshka=sizes)
