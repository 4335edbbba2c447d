import numpy as np
import pytest

import benday as bd
from support.helpers import normal, numeric_gradient


def trainer_on(scores, loss):
    b = bd.Builder()
    return bd.Trainer(b.build(b.op.Identity(b.parameter("w", scores), name="y")), loss)


def cross_entropy(
    y, labels, axis=-1, ignore_index=-100, label_smoothing=0.0, weight=None, shift=False, reduction="mean"
):
    y = np.moveaxis(y, axis, -1)
    y, labels = (y[..., :-1, :], labels[..., 1:]) if shift else (y, labels)
    y, labels = y[labels != ignore_index], labels[labels != ignore_index]
    surprise = np.log(np.exp(y).sum(-1, keepdims=True)) - y
    weight = np.ones(y.shape[-1]) if weight is None else np.array(weight)
    own = (weight[labels] * surprise[np.arange(len(y)), labels]).sum()
    total = (1 - label_smoothing) * own + label_smoothing * (surprise * weight).mean(-1).sum()
    return total / weight[labels].sum() if reduction == "mean" else total


def check(loss, formula, scores, batch):
    trainer = trainer_on(scores, loss)
    assert trainer.evaluate(batch)["loss"] == pytest.approx(formula(scores), rel=1e-10)
    np.testing.assert_allclose(trainer.gradients(batch)["w"], numeric_gradient(formula, scores), atol=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "sum"},
        {"axis": 1},
        {"shift": True},
        {"ignore_index": 2, "label_smoothing": 0.2},
        {"weight": [1.0, 0.5, 3.0, 2.0]},
        {"weight": [1.0, 0.5, 3.0, 2.0], "label_smoothing": 0.1, "shift": True},
    ],
    ids=str,
)
def test_cross_entropy(options):
    labels = np.array([[0, 3, 1, 2], [2, options.get("ignore_index", -100), 0, 1]])
    formula = lambda y: cross_entropy(y, labels, **options)  # noqa: E731
    check(bd.CrossEntropy("y", **options), formula, normal(2, 4, 4, dtype=np.float64), {"labels": labels})


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (bd.MSE("y"), lambda y, t: ((y - t) ** 2).mean()),
        (bd.MSE("y", reduction="sum"), lambda y, t: ((y - t) ** 2).sum()),
        (bd.L1("y"), lambda y, t: abs(y - t).mean()),
        (bd.L1("y", None, scale=0.1, reduction="sum"), lambda y, t: 0.1 * abs(y).sum()),
    ],
)
def test_distances(loss, formula):
    target = normal(3, 5, seed=1, dtype=np.float64)
    check(loss, lambda y: formula(y, target), normal(3, 5, dtype=np.float64), {"labels": target})


def test_with_every_label_ignored_the_loss_and_gradient_are_zero():
    trainer, batch = trainer_on(normal(2, 3), bd.CrossEntropy("y")), {"labels": [-100, -100]}
    assert not trainer.gradients(batch)["w"].any()
    assert trainer.step(batch)["loss"] == 0


def test_masked_and_huge_logits_stay_finite():
    scores = np.array([[1e4, 1e4 + 1, -np.inf], [-np.inf, -np.inf, -np.inf]], np.float32)
    trainer, batch = trainer_on(scores, bd.CrossEntropy("y")), {"labels": [0, -100]}
    assert trainer.evaluate(batch)["loss"] == pytest.approx(np.log(1 + np.e))
    np.testing.assert_allclose(trainer.gradients(batch)["w"], [[-0.731059, 0.731059, 0], [0, 0, 0]], atol=1e-6)


def test_a_column_of_predictions_is_not_broadcast_against_a_row_of_labels():
    trainer = trainer_on(np.array([[1.0], [2.0]], np.float32), bd.MSE("y"))
    assert trainer.evaluate({"labels": [1, 4]})["loss"] == 2
    with pytest.raises(bd.InputError, match=r"'labels' has shape \[2, 2\]"):
        trainer.evaluate({"labels": np.ones((2, 2))})
