"""Rows that are packed end to end have the losses, scores and gradients of padded ones."""

import numpy as np
import pytest

import benday as bd
from benday.data.collation.balancing import balanced_batches
from support.checkpoints import VOCABULARY, main_output, random_for
from support.helpers import assert_same
from support.packing import PACKING, loss_for, without_dropout

QUICK = ("LlamaForCausalLM", "RobertaForSequenceClassification")
BY_TOKEN = ("causal-lm", "masked-lm", "token-classification")


def batch_of(model, lengths):
    random = random_for("packing")
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    batch = {"input_ids": random.integers(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask.astype(np.int64)}
    batch["token_type_ids"] = random.integers(2, size=mask.shape)
    if "decoder_input_ids" in model.inputs:
        batch["decoder_input_ids"] = random.integers(VOCABULARY, size=(len(mask), 5))
    if "logits" in model.outputs:
        labels = np.where(mask, random.integers(model.outputs["logits"].shape[-1], size=mask.shape), -100)
        kind = model.pretrained.kind
        batch["labels"] = labels if kind in BY_TOKEN else batch.get("decoder_input_ids", labels[:, 0])
    return batch


def compare(model, lengths, tokens_per_row, **options):
    padded, output = batch_of(model, lengths), main_output(model)
    packed = padded | {"packed_length": np.full(len(lengths), tokens_per_row)}
    first, second = (bd.Trainer(model, loss_for(model), bd.SGD(lr=0.1), **given) for given in (options, {}))
    assert str(first.plan(packed)) != str(first.plan(padded))
    assert first.step(packed)["loss"] == pytest.approx(second.step(padded)["loss"], rel=1e-5, abs=1e-6)
    assert_same(first.parameters, second.parameters, rtol=1e-4, atol=2e-6)
    found, expected = first.evaluate(packed)[output], second.evaluate(padded)[output]
    is_by_token = (found.ndim == 3 or output == "start_logits") and "decoder_input_ids" not in model.inputs
    where = padded["attention_mask"] == 1 if is_by_token else ...
    np.testing.assert_allclose(found[where], expected[where], atol=2e-4)


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in PACKING])
@pytest.mark.sweep
def test_each_architecture(name, tmp_path):
    compare(without_dropout(tmp_path, name), [12, 1, 7, 9, 12, 2, 11, 5], 8)


@pytest.mark.slow
def test_long_rows_with_adapters_on_a_quantized_base(tmp_path):
    model = bd.lora(bd.quantize(without_dropout(tmp_path, "LlamaForCausalLM"), block=16))
    compare(model, [150, 3, 290, 47, 48, 1], 90, micro_batches=4)


@pytest.mark.parametrize(("count", "size"), [(2000, 16), (301, 4), (5, 16), (16, 16), (40, 1)])
def test_batches_have_every_row_once_and_the_same_sums_in_each_epoch(count, size):
    random = np.random.default_rng(0)
    lengths = np.minimum(random.lognormal(3.2, 0.6, count).astype(int) + 1, 256)
    epochs = [balanced_batches(random.permutation(count), lengths, size) for _ in range(2)]
    assert sorted(np.concatenate(epochs[0])) == list(range(count))
    assert sorted(map(len, epochs[0]), reverse=True) == [size] * (count // size) + [count % size] * (count % size > 0)
    sums = [[lengths[rows].sum() for rows in each] for each in epochs]
    assert sums[0] == sums[1]
    if count == 2000:
        assert max(sums[0]) < 1.02 * np.mean(sums[0])
        assert {*map(frozenset, epochs[0])}.isdisjoint(map(frozenset, epochs[1]))
