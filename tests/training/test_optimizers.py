"""Each optimizer for 20 steps, against PyTorch's results (recorded/record_optimizers.py) or Lamb's formula."""

import json

import numpy as np
import pytest

import benday as bd
from support import SUPPORT
from support.helpers import assert_same, labelled, perceptron

RECORDED = json.loads((SUPPORT / "recorded" / "optimizers.json").read_text())
BATCH = {"x": np.sin(np.arange(18.0)).reshape(6, 3), "labels": np.arange(12.0).reshape(6, 2) % 3 / 2}
ADORNMENTS = {"lr": lambda step: 0.01 * min(step + 1, 5), "groups": {"b": {"weight_decay": 0.5, "lr": 0.02}}}


def make_trainer(optimizer, bias=None, **options):
    b = bd.Builder()
    w = b.parameter("w", np.cos(np.arange(6.0)).reshape(3, 2))
    y = b.op.Add(
        b.input("x", np.float64, ["n", 3]) @ w, b.parameter("b", np.cos(np.arange(2.0)) if bias is None else bias)
    )
    return bd.Trainer(b.build(y), bd.BinaryCrossEntropy(y.name), optimizer, **options)


@pytest.mark.parametrize(("name", "settings", "adorned", "expected"), RECORDED, ids=[str(row[:3]) for row in RECORDED])
def test_follows_pytorch(name, settings, adorned, expected):
    optimizer = getattr(bd, name)(**settings, **(ADORNMENTS if adorned else {}))
    trainer = make_trainer(optimizer, clip_norm=0.2 if adorned else None)
    for _ in range(20):
        trainer.step(BATCH)
    assert_same(trainer.parameters, {key: np.array(value) for key, value in expected.items()}, atol=1e-10)


@pytest.mark.parametrize("largest", [10, 0.5, 0])
def test_lamb_follows_its_formula(largest):
    optimizer = bd.Lamb(weight_decay=0.1, max_weight_norm=largest, **ADORNMENTS)
    trainer = make_trainer(optimizer, bias=np.zeros(2), clip_norm=0.2)
    first, second = {"w": 0, "b": 0}, {"w": 0, "b": 0}
    for step in range(20):
        gradients, expected = trainer.gradients(BATCH), {}
        clipping = min(1, 0.2 / (np.sqrt(sum((each**2).sum() for each in gradients.values())) + 1e-6))
        for name, rate, decay in (("w", ADORNMENTS["lr"](step), 0.1), ("b", 0.02, 0.5)):
            weight, gradient = trainer.parameters[name], gradients[name] * clipping
            first[name], second[name] = 0.9 * first[name] + 0.1 * gradient, 0.999 * second[name] + 0.001 * gradient**2
            spread = np.sqrt(second[name] / (1 - 0.999 ** (step + 1))) + 1e-8
            direction = first[name] / (1 - 0.9 ** (step + 1)) / spread + decay * weight
            norm = min(np.linalg.norm(weight), largest)
            expected[name] = weight - rate * (norm / np.linalg.norm(direction) if norm else 1) * direction
        trainer.step(BATCH)
        assert_same(trainer.parameters, expected, atol=1e-12)


@pytest.mark.parametrize("scale", [None, "dynamic"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adamax", "Adagrad", "RMSprop", "Adadelta", "Lamb"])
def test_an_update_is_one_pass_over_the_weight(name, scale):
    plan = make_trainer(getattr(bd, name)(), loss_scale=scale).plan(BATCH)
    touching = [
        entry
        for entry in plan._schedule.entries
        if entry.kind == "kernel" and any(w.buffer.space == "state" and w.buffer.key[1] == "w" for w in entry.writes)
    ]
    assert 1 <= len(touching) <= (2 if name == "Lamb" else 1)
    assert plan.copied_bytes <= 8  # a counter that is checked before the commit point


def test_binary_labels_must_be_fractions():
    with pytest.raises(bd.InputError, match=r"'labels' has the value 2 at \[0, 1\]"):
        make_trainer(bd.SGD()).step(BATCH | {"labels": np.tile([0, 2], (6, 1))})


def test_amsgrad_can_be_switched_off_between_steps():
    loss, fast = bd.CrossEntropy("logits"), {"lr": 0.1, "betas": (0.5, 0.5)}
    plain, switched = (bd.Trainer(perceptron(), loss, bd.Adam(**fast, amsgrad=each)) for each in (False, True))
    for step in range(4):
        plain.step(labelled(seed=step)), switched.step(labelled(seed=step))
        switched.optimizer.amsgrad = False
    assert_same(switched.parameters, plain.parameters)


def test_a_small_binary_loss_is_not_rounded_to_zero():
    b = bd.Builder()
    model = b.build(b.op.Mul(b.input("x", np.float32, [1]), b.parameter("w", np.float32([20])), name="y"))
    found = bd.Trainer(model, bd.BinaryCrossEntropy("y")).evaluate({"x": [-1.0], "labels": [0.0]})["loss"]
    assert found == pytest.approx(np.log1p(np.exp(-20)), rel=1e-5)
