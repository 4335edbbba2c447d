"""A job follows the learning rate or schedule that it is given, and has its own otherwise."""

import numpy as np
import pytest

import benday as bd
from benday.loop import image_defaults
from support.helpers import normal, parse, perceptron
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


NORMALIZED = (
    "c = Conv(x, w) {outputs} = BatchNormalization{mode}(c, scale, shift, mean, variance) p = GlobalAveragePool(h)"
)
ATTENDING = "c = Conv(x, w) s = MatMul(c, c) a = Softmax(s) h = MatMul(a, c) p = GlobalAveragePool(h)"
IN_TRAINING = NORMALIZED.format(outputs="h, next_mean, next_variance", mode="<training_mode = 1>")
IN_INFERENCE = NORMALIZED.format(outputs="h", mode="")


@pytest.mark.parametrize(
    ("body", "batch_norm", "defaults"),
    [
        (IN_TRAINING, "file", image_defaults.WITH_BATCH_NORM),
        (IN_TRAINING, "frozen", image_defaults.CONVOLUTIONAL),
        (IN_INFERENCE, "file", image_defaults.CONVOLUTIONAL),
        (IN_INFERENCE, "train", image_defaults.WITH_BATCH_NORM),
        (ATTENDING, "file", image_defaults.TRANSFORMER),
    ],
    ids=["batch norm", "frozen", "inference mode", "switched on", "attention"],
)
def test_an_image_models_kind_decides_its_learning_rate(body, batch_norm, defaults, photos, tmp_path):
    text = f"(float[n,3,8,8] x) => (float[n,2] y) {{ {body} f = Flatten(p) z = Gemm(f, head, bias) y = Softmax(z) }}"
    ones, zeros = np.ones(4, "f"), np.zeros(4, "f")
    weights = {"w": normal(4, 3, 3, 3) / 5, "head": normal(4, 2) / 5, "bias": zeros[:2]}
    norm = {} if body == ATTENDING else {"scale": ones, "shift": zeros, "mean": zeros, "variance": ones}
    job = bd.prepare(parse(text, **weights, **norm), photos, validation=0)
    bd.finetune(job, tmp_path / "out.onnx", steps=1, batch_norm=batch_norm)
    np.testing.assert_allclose(
        np.abs(bd.load(tmp_path / "out.onnx").parameters["bias"]), defaults.learning_rate, rtol=1e-3
    )
