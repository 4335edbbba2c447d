"""A job follows the learning rate or schedule that it is given, and has its own otherwise."""

import numpy as np
import pytest

import benday as bd
from support.helpers import perceptron
from support.sample_files import measurements


@pytest.fixture
def first_update(tmp_path):
    """Adam's first step moves each weight by the learning rate."""
    data, _ = measurements(tmp_path / "data.csv", lambda x: x[:, :3].argmax(1))
    job = bd.prepare(perceptron(), data, validation=0)

    def measure(**options):
        bd.finetune(job, tmp_path / "out.onnx", steps=1, **options)
        return np.abs(bd.load(tmp_path / "out.onnx").parameters["second.bias"] - job.model.parameters["second.bias"])

    return measure


@pytest.mark.parametrize("rate", [1e-3, 0.25])
def test_an_optimizers_rate_or_schedule_is_followed(rate, first_update):
    for optimizer in (bd.AdamW(lr=rate), bd.AdamW(lr=lambda step: rate)):
        np.testing.assert_allclose(first_update(optimizer=optimizer), rate, rtol=1e-3)


def test_an_optimizer_without_a_rate_gets_the_tasks(first_update):
    np.testing.assert_array_equal(first_update(optimizer=bd.AdamW(weight_decay=0.1)), first_update())
    np.testing.assert_allclose(first_update(optimizer=bd.AdamW(weight_decay=0.1), lr=0.25), 0.25, rtol=1e-3)


def test_two_rates_are_refused(first_update):
    with pytest.raises(bd.InputError, match="given twice"):
        first_update(optimizer=bd.AdamW(lr=0.1), lr=0.2)
