"""An output head that does not train runs through slices of its classes, with the results of the whole logits."""

from dataclasses import replace

import numpy as np
import pytest

import benday as bd
from benday.runtime import machine
from support.helpers import normal, parse

ROWS, FEATURES, CLASSES = 100, 8, 700
TEXT = f"(float[{ROWS},{FEATURES}] x) => (float[] logits) {{ h = Mul(x, gain) p = MatMul(h, w) logits = Add(p, bias) }}"
CLASS_WEIGHTS = np.linspace(0.5, 2, CLASSES)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """Make three chunks of 34 rows, short ones of 9, and three slices of the classes."""
    sizes = {"fewest_head_logits": 1, "most_head_chunk_rows": 40, "frozen_head_chunk_rows": 40, "head_slice_logits": 1}
    monkeypatch.setattr(machine, "TARGET", replace(machine.TARGET, **sizes))


def trainer_for(w, bias, **options):
    model = bd.load(parse(TEXT, gain=np.full(FEATURES, 1.0, np.float32), w=w, bias=bias))
    loss = bd.CrossEntropy("logits", weight=CLASS_WEIGHTS, reduction="sum")
    return bd.Trainer(model, loss, trainable=["gain"], outputs=["grad:x"], **options)


def in_float64(x, w, bias, labels):
    """Return the summed loss and its gradient by `x`."""
    logits, is_label = x.astype(float) @ w + bias, np.arange(CLASSES) == labels[:, None]
    own = np.where(is_label, logits, 0).sum(1, keepdims=True)
    others, weights = np.exp(np.where(is_label, -np.inf, logits - own)), (is_label @ CLASS_WEIGHTS)[:, None]
    odds = others.sum(1, keepdims=True)
    return (weights * np.log1p(odds)).sum(), weights * (others - odds * is_label) / (1 + odds) @ w.T


@pytest.mark.parametrize("counted", [0, 1, 27, 28, 35, 61, 62, 100])
def test_any_number_of_rows_may_count(counted):
    x, w, bias, random = normal(ROWS, FEATURES), normal(FEATURES, CLASSES), normal(CLASSES), np.random.default_rng(0)
    bias[:256] = -np.inf  # a whole slice is hidden
    labels = np.where(random.permutation(ROWS) < counted, random.integers(256, CLASSES, ROWS), -100)
    trainer, batch = trainer_for(w, bias), {"x": x, "labels": labels}
    assert sum(entry.count == 3 for entry in trainer.plan(batch)._schedule.entries) == 6
    found, (loss, gradient) = trainer.step(batch), in_float64(x, w, bias, labels)
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(found["grad:x"], gradient, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_a_confident_rows_tiny_gradient_keeps_its_digits(precision, tolerance):
    x, w, labels = normal(ROWS, FEATURES, seed=1) / 4, normal(FEATURES, CLASSES), np.full(ROWS, 7)
    bias = np.where(np.arange(CLASSES) == 7, 25, 0).astype(np.float32)
    found = trainer_for(w, bias, precision=precision).step({"x": x, "labels": labels})
    loss, gradient = in_float64(x, w, bias, labels)
    assert 0 < loss < 1e-4 and found["loss"] == pytest.approx(loss, rel=tolerance)
    assert np.linalg.norm(found["grad:x"] - gradient) < tolerance * np.linalg.norm(gradient)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("place", [3, 600], ids=["the label", "another class"])
def test_a_logit_that_is_not_finite_stops_the_step(value, place):
    trainer = trainer_for(normal(FEATURES, CLASSES), np.where(np.arange(CLASSES) == place, value, 0).astype(np.float32))
    with pytest.raises(bd.NonFiniteError):
        trainer.step({"x": normal(ROWS, FEATURES), "labels": np.full(ROWS, 3)})
