"""Rows that are packed end to end have the losses, scores and gradients of padded ones."""

import numpy as np
import pytest

import benday as bd
from benday.data.balancing import balanced
from benday.data.texts import CAPACITY
from benday.models.model import document_of
from benday.models.pretrained.building import architecture_of, kind_of
from benday.models.pretrained.packing import BY_TOKEN, Packer
from benday.runtime.training.packed_model import PackedModel
from support.checkpoints import VOCABULARY, random_for, recorded, write_recorded
from support.helpers import assert_same
from support.internals import engine_of

PACKING = [
    name
    for name, case in recorded().items()
    if architecture_of(case["config"]).can_pack and kind_of(case["config"]) in (*BY_TOKEN, "text")
]
QUICK = ("LlamaForCausalLM", "RobertaForSequenceClassification")


def compare(model, lengths, width):
    kind, random = document_of(model).pretrained.kind, random_for("packing")
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    batch = {"input_ids": random.integers(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask.astype(np.int64)}
    batch |= {"token_type_ids": random.integers(2, size=mask.shape), CAPACITY: np.array(width)}
    classes = model.outputs["logits"].shape[-1]
    labels = np.where(mask, random.integers(classes, size=mask.shape), -100)
    batch["labels"] = labels if kind in BY_TOKEN else labels[:, 0]
    loss, packer = bd.CrossEntropy("logits", shift=kind == "next"), Packer.of(document_of(model), kind == "next", -100)
    packed, padded = (bd.Trainer(form, loss, bd.SGD(lr=0.1)) for form in (PackedModel(model, packer), model))
    assert packed.plan(batch).applied["RecognizeAttention"]
    assert "packed input_ids" in engine_of(packed).validator.signatures
    assert_same(packed.gradients(batch, None), padded.gradients(batch, None), rtol=1e-3, atol=2e-5)
    assert packed.step(batch)["loss"] == pytest.approx(padded.step(batch)["loss"], rel=1e-5)
    found, expected = (each.evaluate(batch)["logits"][mask if kind in BY_TOKEN else ...] for each in (packed, padded))
    np.testing.assert_allclose(found, expected, atol=2e-4)


def without_dropout(folder, name, **settings):
    config = recorded()[name]["config"]
    keys = (key for key in {**architecture_of(config).defaults, **config} if "drop" in key)
    others = ("classifier_dropout", "hidden_dropout")
    return bd.load(write_recorded(folder, name, **dict.fromkeys((*keys, *others), 0.0), **settings))


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in PACKING])
@pytest.mark.sweep
def test_each_architecture(name, tmp_path):
    compare(without_dropout(tmp_path, name), [12, 1, 7, 9, 12, 2, 11, 5], 64)


@pytest.mark.slow
def test_long_rows_with_adapters_on_a_quantized_base(tmp_path):
    model = bd.lora(bd.quantize(without_dropout(tmp_path, "LlamaForCausalLM"), block=16))
    compare(model, [150, 3, 290, 47, 48, 1], 0)


@pytest.mark.parametrize(("count", "size"), [(2000, 16), (301, 4), (5, 16), (16, 16), (40, 1)])
def test_batches_have_every_row_once_and_the_same_sums_in_each_epoch(count, size):
    random = np.random.default_rng(0)
    lengths = np.minimum(random.lognormal(3.2, 0.6, count).astype(int) + 1, 256)
    epochs = [balanced(random.permutation(count), lengths, size) for _ in range(2)]
    assert sorted(np.concatenate(epochs[0])) == list(range(count))
    assert [len(each) for each in epochs[0]] == [size] * (count // size) + [count % size] * (count % size > 0)
    sums = [[lengths[rows].sum() for rows in each] for each in epochs]
    assert sums[0] == sums[1]
    if count == 2000:
        assert max(sums[0]) < 1.02 * np.mean(sums[0])
        assert {*map(frozenset, epochs[0])}.isdisjoint(map(frozenset, epochs[1]))
