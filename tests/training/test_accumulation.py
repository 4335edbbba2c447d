"""Micro-batches, gradient sums, clipping, and many steps in one call."""

import signal

import numpy as np
import pytest

import benday as bd
from support.helpers import assert_same, labelled, normal, parse, perceptron, tied_model

LOSS = bd.CrossEntropy("logits")


def trained(model, loss, batch, steps=2, **options):
    trainer = bd.Trainer(model, loss, bd.SGD(lr=0.1, momentum=0.9), threads=2, **options)
    return trainer, [trainer.step(batch) for _ in range(steps)][-1]


@pytest.mark.parametrize("parts", [3, 50, *(pytest.param(parts, marks=pytest.mark.slow) for parts in (2, 5))])
@pytest.mark.parametrize(
    "loss",
    [
        bd.CrossEntropy("logits", weight=[1, 2, 5]),
        bd.CrossEntropy("logits", reduction="sum"),
        bd.MSE("logits", None),
        lambda b: b.op.ReduceMean(b.op.Exp(b["logits"])),
    ],
    ids=["weighted", "sum", "mse", "function"],
)
def test_micro_batches_equal_the_whole_batch(loss, parts):
    batch = labelled(rows=11, dtype=np.float64)
    batch["labels"][:5] = -100
    outputs = ["logits", "grad:hidden", "grad:first.bias", "second.bias"]
    (whole, expected), (split, results) = (
        trained(perceptron(np.float64), loss, batch, outputs=outputs, micro_batches=each) for each in (1, parts)
    )
    assert_same(results, expected, atol=1e-12)
    assert_same(split.parameters, whole.parameters, atol=1e-12)
    assert_same(
        split.gradients(batch, wrt=["x", "first.weight"]), whole.gradients(batch, wrt=["x", "first.weight"]), atol=1e-12
    )
    assert_same(split.evaluate(batch), whole.evaluate(batch), atol=1e-12)


def test_micro_batches_shrink_the_arena_and_need_a_dynamic_axis():
    model, batch = perceptron(hidden=500), labelled(rows=4000)
    whole, split = (bd.Trainer(model, LOSS, micro_batches=each, threads=1).plan(batch) for each in (1, 8))
    assert split.arena_bytes < whole.arena_bytes / 4
    fixed = bd.load(parse("(float[4,2] x) => (float[4,2] y) { y = Mul(x, w) }", w=normal(2)))
    with pytest.raises(bd.InputError, match="dynamic"):
        bd.Trainer(fixed, bd.L1("y", None), micro_batches=2).step({"x": normal(4, 2)})


def test_each_micro_batch_draws_its_own_mask_and_updates_the_statistics():
    text = "(float[n,64] x) => (float[n,64] y) { b, m, v = BatchNormalization <training_mode = 1, momentum = 0.5> "
    text += "(x, s, o, mean, variance) y = Dropout(b, ratio, on) }"
    vectors = {name: np.ones(64, np.float32) for name in ("s", "o", "mean", "variance")}
    model, x = bd.load(parse(text, ratio=np.float32(0.5), on=True, **vectors)), normal(12, 64)
    trainer, results = trained(model, bd.MSE("y", None), {"x": x}, steps=1, outputs=["y"], micro_batches=3)
    assert len({part.tobytes() for part in np.split(results["y"] == 0, 3)}) == 3
    first, second, third = (part.mean(0) for part in np.split(x, 3))
    np.testing.assert_allclose(trainer.parameters["mean"], (1 + first) / 8 + second / 4 + third / 2, atol=1e-6)


def test_a_fault_in_a_late_micro_batch_changes_nothing():
    trainer, batch = bd.Trainer(perceptron(), LOSS, micro_batches=3), labelled()
    batch["labels"][-1] = 9
    with pytest.raises(bd.InputError, match="'labels' has the value 9"):
        trainer.step(batch)
    assert_same(trainer.parameters, perceptron().parameters)


def test_a_weight_used_twelve_times_has_one_gradient():
    b = bd.Builder()
    x, w = b.input("x", np.float32, ["batch", 1024]), b.parameter("w", normal(1024, 1024) / 32)
    for _ in range(12):
        x = b.op.Tanh(x @ b.op.Transpose(w))
    model, loss, batch = b.build(x), bd.MSE(x.name, None), {"x": normal(8, 1024)}
    trainer, plain = trained(model, loss, batch)[0], trained(model, loss, batch, patterns=bd.Patterns("none"))[0]
    plan = trainer.plan(batch)
    assert (plan.applied["InitAccumulate"], plan.copied_bytes) == (1, 0)
    assert plan.arena_bytes < 1.3 * 1024 * 1024 * 4
    assert all(
        "Einsum" in each["ops"] for each in plan.to_json()["kernels"] if each["ops"] and each["ops"][0] == "Accumulate"
    )
    assert_same(trainer.parameters, plain.parameters, atol=1e-6)


@pytest.mark.parametrize("transposed_table", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_tied_table_has_one_gradient(parts, transposed_table):
    model, ids = tied_model(20_000, 256, transposed_table), np.random.default_rng(0).integers(0, 9, (4, 8))
    batch = {"ids": ids, "labels": ids * 7}
    trainer = trained(model, LOSS, batch, micro_batches=parts)[0]
    plan = trainer.plan(batch)
    assert plan.applied["TiedGather"]
    assert plan.arena_bytes < 1.3 * 20_000 * 256 * 4
    assert plan.copied_bytes == 0
    assert_same(trainer.parameters, trained(model, LOSS, batch, patterns=bd.Patterns("none"))[0].parameters, atol=1e-6)
    without = bd.Trainer(
        model, LOSS, micro_batches=parts, patterns=bd.Patterns(disable=["TiedGather", "ScatterIntoSum"])
    ).plan(batch)
    assert parts == 1 or without.arena_bytes > 1.9 * 20_000 * 256 * 4


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("limit", [0.05, 100])
def test_clipping_scales_by_the_global_norm(limit, parts):
    model, batch = perceptron(), labelled()
    trainer = bd.Trainer(model, LOSS, bd.SGD(lr=1), clip_norm=limit, micro_batches=parts)
    batch["labels"][0] = -100
    gradients = trainer.gradients(batch)
    factor = min(1, limit / np.sqrt(sum((each**2).sum() for each in gradients.values())))
    trainer.step(batch)
    assert_same(trainer.parameters, {k: w - factor * gradients[k] for k, w in model.parameters.items()}, atol=1e-6)


@pytest.mark.parametrize("options", [{"clip_norm": 1}, {"micro_batches": 2}])
def test_a_non_finite_gradient_raises_where_all_are_known_first(options):
    model = bd.load(parse("(float[n] x) => (float[n] y) { p = Mul(x, w) y = Sqrt(p) }", w=np.ones(1, np.float32)))
    trainer = bd.Trainer(model, lambda b: b.op.ReduceMean(b["y"]), **options)
    with pytest.raises(bd.NonFiniteError, match="gradient"):
        trainer.step({"x": [1, 0]})
    assert (trainer.step_count, trainer.parameters["w"]) == (0, 1)


def series(count):
    batches = [labelled(seed=number) for number in range(count)]
    return batches, {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}


def scheduled():
    return bd.Trainer(perceptron(dropout=0.2), LOSS, bd.AdamW(lr=lambda step: 0.01 * (step + 1)), outputs=["logits"])


@pytest.mark.parametrize(
    ("keep", "select"),
    [("all", lambda x: x), ("final", lambda x: x[-1]), ("sum", lambda x: x.sum(0)), (3, lambda x: x[2::3])],
)
def test_steps_equal_single_steps(keep, select):
    (batches, arrays), one_by_one, together = series(7), scheduled(), scheduled()
    for trainer in (one_by_one, together):
        trainer.step(batches[0])
    results = [one_by_one.step(batch) for batch in batches]
    expected = {name: np.asarray(select(np.stack([each[name] for each in results]))) for name in results[0]}
    assert_same(together.steps(arrays, keep=keep), expected, atol=1e-5)
    assert_same(together.parameters, one_by_one.parameters)


def test_an_error_keeps_the_steps_before_it():
    (batches, arrays), trainer, twin = series(5), scheduled(), scheduled()
    arrays["labels"][3, 0] = 3
    with pytest.raises(bd.InputError, match="batch 3 of 5"):
        trainer.steps(arrays)
    twin.steps(batches[:3])
    assert trainer.step_count == 3
    assert_same(trainer.parameters, twin.parameters)


def test_an_interrupt_ends_a_series_between_steps():
    trainer, twin = (bd.Trainer(perceptron(hidden=100_000), LOSS) for _ in range(2))
    arrays = {name: np.repeat(array[None], 20_000, 0) for name, array in labelled().items()}

    def interrupt_once_under_way(*_):
        if trainer.step_count:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt_once_under_way)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            trainer.steps(arrays)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert 0 < trainer.step_count < 20_000
    twin.steps({name: array[: trainer.step_count] for name, array in arrays.items()})
    assert_same(trainer.parameters, twin.parameters)
