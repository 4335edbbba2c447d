"""Shared prefixes and a last layer for scored tokens alone give the losses and gradients of padded rows."""

from dataclasses import replace

import numpy as np
import pytest

import benday as bd
from benday.data.collation.prefixes import inherited_lengths, usual_shared_length
from benday.nn import functional as F
from benday.runtime import machine
from support.checkpoints import VOCABULARY, main_output, recorded, write_recorded
from support.helpers import assert_same
from support.packing import loss_for, without_dropout

HINTS = ("packed_length", "shared_length", "scored_share")
#: Between them they have windows, absolute positions, rotary ones that stretch with the length, and each kind of head.
DECODERS = [
    "MistralForCausalLM",
    "GPT2LMHeadModel",
    "Gemma3TextForSequenceClassification",
    "Qwen3ForTokenClassification",
    "LlamaForCausalLM dynamic",
]
SLOW = pytest.mark.slow


def tree_batch(scale=1, scored="answers", seed=0):
    """Eight rows, out of order: a system prompt, two questions, and one row that shares nothing.

    One row is a repeat, one is the start of others, and one is all padding.
    """
    random = np.random.default_rng(seed)
    system, first, second, *own = (random.integers(3, VOCABULARY, n * scale) for n in (7, 3, 2, 2, 4, 3, 1, 5))
    rows = [
        (system, first, own[0]),
        (system, second, own[2]),
        (own[4],),
        (system, first, own[1]),
        (system[:4],),
        (system, second, own[3]),
        (system, first, own[0]),
        (system[:0],),
    ]
    lengths = np.array([sum(map(len, row)) for row in rows])
    positions = np.arange(lengths.max())
    mask = positions < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate([part for row in rows for part in row])
    labels = {
        "answers": np.where(positions >= lengths[:, None] - 2 * scale, ids, -100),
        "all": ids,
        # Rows that share a token disagree on its label, and on whether it has one.
        "at random": np.where(random.random(ids.shape) < 0.6, random.integers(3, size=ids.shape), -100),
    }[scored]
    batch = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": np.where(mask, labels, -100)}
    return batch | {"packed_length": np.full(8, 10 * scale), "shared_length": np.full(8, 6 * scale)}


def padded(batch):
    return {name: array for name, array in batch.items() if name not in HINTS}


def entry_point(trainer, batch):
    return trainer._step._packing.applied(trainer._step.entry_point, batch)


def attention_shapes(plan):
    """Return the numbers of queries and of keys in each forward attention kernel."""
    ops = (node.op for entry in plan._schedule.entries for node in entry.nodes if node.op.type == "Attention")
    return [(op.inputs[0].shape[-2], op.inputs[1].shape[-2]) for op in ops]


def compare(model, loss, batch, tolerance=1, **options):
    """Take a step with the batch's hints and one without, and return the first trainer."""
    fast, plain = (bd.Trainer(model, loss, bd.SGD(lr=0.1), **given) for given in (options, {}))
    assert fast.step(batch)["loss"] == pytest.approx(plain.step(padded(batch))["loss"], rel=1e-5 * tolerance, abs=1e-6)
    assert_same(fast.parameters, plain.parameters, rtol=1e-4 * tolerance, atol=2e-6 * tolerance)
    return fast


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n == "MistralForCausalLM" else SLOW) for n in DECODERS])
@pytest.mark.sweep
def test_each_decoder_shares_prefixes(name, tmp_path):
    model, batch = without_dropout(tmp_path, name), tree_batch(scored="at random")
    if "logits" in model.outputs and model.pretrained.kind != "causal-lm":
        by_token = len(model.outputs["logits"].shape) == 3
        batch["labels"] = np.minimum(batch["labels"], 1) if by_token else np.arange(8) % 2
    trainer = compare(model, loss_for(model), batch)
    assert max(attention_shapes(trainer.plan(batch))) == (38, 38)
    output, is_token = main_output(model), batch["attention_mask"] == 1
    found, expected = (trainer.evaluate(given)[output] for given in (batch, padded(batch)))
    where = is_token if found.ndim == 3 else ...
    np.testing.assert_allclose(found[where], expected[where], atol=2e-4)


def test_the_last_layer_has_queries_for_scored_tokens_alone(tmp_path):
    model, batch = without_dropout(tmp_path, "MistralForCausalLM"), tree_batch() | {"scored_share": np.full(8, 0.4)}
    trainer = compare(model, bd.CrossEntropy("logits", shift=True), batch)
    assert attention_shapes(trainer.plan(batch))[-2:] == [(38, 38), (15, 38)]
    # A batch with more labels than it announces loses none.
    assert not entry_point(trainer, batch | {"scored_share": np.full(8, 0.3)}).most_scored


@SLOW
@pytest.mark.parametrize("scored", ["answers", "all", "at random"])
def test_long_rows_with_a_window_adapters_a_chunked_head_and_micro_batches(scored, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "TARGET", replace(machine.TARGET, fewest_head_logits=1))
    model = without_dropout(tmp_path, "MistralForCausalLM", sliding_window=150, max_position_embeddings=512)
    model, batch = bd.lora(bd.quantize(model, block=16)), tree_batch(20, scored) | {"scored_share": np.full(8, 0.32)}
    loss = bd.CrossEntropy("logits", shift=True, label_smoothing=0.1, weight=np.linspace(1, 2, VOCABULARY))
    trainer = compare(model, loss, batch, micro_batches=2)
    assert entry_point(trainer, batch).shares_prefixes
    assert bool(entry_point(trainer, batch).most_scored) == (scored == "answers")
    assert scored == "answers" or trainer.plan(batch).applied["ChunkOutputHead"]


@SLOW
@pytest.mark.usefixtures("card")
def test_on_cuda(tmp_path):
    model, batch = without_dropout(tmp_path, "MistralForCausalLM"), tree_batch() | {"scored_share": np.full(8, 0.4)}
    compare(model, bd.CrossEntropy("logits", shift=True), batch, device="cuda")


def test_a_series_of_steps_has_room_for_its_fullest_batch(tmp_path):
    model, loss = without_dropout(tmp_path, "MistralForCausalLM"), bd.CrossEntropy("logits", shift=True)
    first = tree_batch() | {"scored_share": np.full(8, 0.4)}
    second = first | {"input_ids": first["input_ids"].copy()}
    second["input_ids"][0, 0] += 1  # this row no longer shares
    series = {name: np.stack([first[name], second[name]]) for name in first}
    trainer = bd.Trainer(model, loss)
    assert entry_point(trainer, series) == entry_point(trainer, second) != entry_point(trainer, first)


@SLOW
def test_a_loss_function_may_weigh_rows_and_change_their_ids(tmp_path):
    def weighted(model, batch):
        def row_losses(logits):
            losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")
            return losses.sum(1)

        other_ids = (batch["input_ids"] + F.arange(8)[:, None]) % VOCABULARY  # these rows share nothing
        both = row_losses(model(batch)) + row_losses(model(batch | {"input_ids": other_ids}))
        return (both * batch["weights"]).mean() / 10

    batch = tree_batch(scored="all") | {"weights": np.linspace(-1, 2, 8, dtype=np.float32)}
    trainer = compare(without_dropout(tmp_path, "MistralForCausalLM"), weighted, batch)
    assert entry_point(trainer, batch).shares_prefixes


def test_only_a_causal_model_shares_and_only_while_it_has_no_dropout(tmp_path):
    def shares(model):
        return [model.can_share_prefixes(is_training) for is_training in (True, False)]

    llama = bd.load(write_recorded(tmp_path / "llama", "LlamaForCausalLM"))
    assert shares(llama) == shares(bd.lora(llama)) == [True, True]
    assert shares(bd.lora(llama, dropout=0.1)) == [False, True]
    assert shares(bd.load(write_recorded(tmp_path / "a", "LlamaForCausalLM", attention_dropout=0.1))) == [False, True]
    for name in ("DistilBertModel", "Gemma3TextModel both ways", "T5EncoderModel", "BartForSequenceClassification"):
        assert shares(without_dropout(tmp_path / name, name)) == [False, False], name


def test_the_packed_length_follows_what_the_rows_have_in_common(tmp_path):
    trainer = bd.Trainer(without_dropout(tmp_path, "LlamaForCausalLM"), bd.CrossEntropy("logits", shift=True))

    def sizes(groups, prompt, **hints):
        ids = np.random.default_rng(0).integers(3, VOCABULARY, (8, 60))
        ids[:, 0], ids[:, prompt] = np.arange(8) % groups, np.arange(8)
        ids[:, 1:prompt] = 5
        batch = {"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids, "packed_length": np.full(8, 60)}
        found = entry_point(trainer, batch | {name: np.full(8, value) for name, value in hints.items()})
        return found.packed_length, found.shares_prefixes

    assert sizes(1, 50, shared_length=50) == (130, True)
    assert sizes(2, 50, shared_length=50) == (210, True)  # it needs 180
    assert sizes(8, 50, shared_length=50) == (480, False)
    assert sizes(4, 50) == (320, True)  # pairs, which need 280
    assert sizes(4, 10) == (480, False)


def test_counting_what_rows_have_in_common():
    rows = [np.array(row) for row in ([1, 2, 3], [4], [1, 2], [1, 2, 5, 6], [1, 2, 3])]
    lengths, inherited = inherited_lengths(rows)
    assert (lengths - inherited).sum() == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    one_prompt = [[np.array([7] * 30 + [row, batch]) for row in range(4)] for batch in range(5)]
    pairs = [[np.array([row // 2] * 30 + [row, batch]) for row in range(4)] for batch in range(5)]
    assert (usual_shared_length(one_prompt), usual_shared_length(pairs)) == (30, 20)


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [
        ("BertForMaskedLM", True),
        pytest.param("ModernBertForMaskedLM", False, marks=SLOW),
        pytest.param("RobertaForSequenceClassification", True, marks=SLOW),
        pytest.param("RobertaForSequenceClassification", False, marks=SLOW),
        pytest.param("LlamaForSequenceClassification", False, marks=SLOW),
    ],
)
@pytest.mark.sweep
def test_the_last_layer_of_chosen_tokens_keeps_its_dropout_masks(name, is_packed, tmp_path):
    model = bd.load(write_recorded(tmp_path, name, attention_dropout=0.1))
    batch = tree_batch() | {"scored_share": np.full(8, 0.2), "token_type_ids": np.zeros((8, 14), np.int64)}
    batch = {key: array for key, array in batch.items() if is_packed or key != "packed_length"}
    if name.endswith("Classification"):
        batch["labels"] = np.arange(8) % 2
    on, off = (
        bd.Trainer(model, bd.CrossEntropy("logits"), bd.SGD(lr=0.1), patterns=bd.Patterns(disable=disabled))
        for disabled in ([], ["PushSelection"])
    )
    assert on.step(batch)["loss"] == pytest.approx(off.step(batch)["loss"], rel=1e-5)
    assert_same(on.parameters, off.parameters, rtol=1e-4, atol=2e-6)

    def multiplies(trainer):
        ops = trainer._step.engine.compiler.compile(entry_point(trainer, batch), padded(batch)).program.graph.ops
        return sum(op.definition.multiplies(op) for op in ops)

    layers = recorded()[name]["config"]["num_hidden_layers"]
    assert multiplies(on) < (1 - 0.4 / layers) * multiplies(off)
