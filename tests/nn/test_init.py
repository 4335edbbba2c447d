"""Initial values have the mean, spread and bounds that `torch.nn.init` documents."""

import math

import numpy as np
import pytest

from benday import nn

FAN_IN, FAN_OUT = 20 * 9, 80 * 9
XAVIER_STD = math.sqrt(2 / (FAN_IN + FAN_OUT))


@pytest.mark.parametrize(
    ("name", "options", "mean", "std", "bound"),
    [
        ("constant_", {"val": 3}, 3, 0, 3),
        ("zeros_", {}, 0, 0, 0),
        ("ones_", {}, 1, 0, 1),
        ("trunc_normal_", {}, 0, 0.8796, 2),
        ("xavier_uniform_", {"gain": 2}, 0, 2 * XAVIER_STD, 2 * math.sqrt(3) * XAVIER_STD),
        ("xavier_normal_", {}, 0, XAVIER_STD, math.inf),
        ("kaiming_uniform_", {"a": math.sqrt(5)}, 0, 1 / math.sqrt(3 * FAN_IN), 1 / math.sqrt(FAN_IN)),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}, 0, math.sqrt(2 / FAN_OUT), math.inf),
    ],
)
def test_distribution(name, options, mean, std, bound):
    nn.manual_seed(0)
    values = getattr(nn.init, name)(nn.Conv2d(20, 80, 3).weight, **options).numpy()
    assert values.mean() == pytest.approx(mean, abs=0.04 * std)
    assert values.std() == pytest.approx(std, rel=0.03)
    assert np.abs(values).max() <= bound * (1 + 1e-6)


def test_a_weight_can_be_scaled_in_place():
    layer = nn.Linear(5, 3)
    before = layer.weight.numpy().copy()
    layer.weight.data *= 2
    np.testing.assert_array_equal((layer.weight + 0).numpy(), 2 * before)
