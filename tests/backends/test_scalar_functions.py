"""The float32 functions of scalar.h, against float64."""

import math

import numpy as np
import pytest

import benday as bd
from support.helpers import parse

FUNCTIONS = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_within_four_units_in_the_last_place(op):
    every_magnitude = np.arange(0, 2**32, 20011, dtype=np.uint64).astype(np.uint32).view(np.float32)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 88.7, 88.73, -103.9, 1e-45]
    x = np.concatenate([every_magnitude, np.linspace(-12, 12, 100_001), special], dtype=np.float32)
    y = bd.Runner(bd.load(parse(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}", 29))).run({"x": x})["y"]
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[op](x.astype(np.float64))
        expected = exact.astype(np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(y[~finite], expected[~finite])
    allowed = np.maximum(4 * np.spacing(np.abs(expected[finite])), np.finfo(np.float32).tiny)
    assert np.all(np.abs(y[finite] - exact[finite]) <= allowed)


def test_gelu_and_its_gradient_are_near_the_exact_ones():
    x = np.concatenate([np.linspace(-12, 12, 100_001), [-1e30, -50, 50, 1e30]], dtype=np.float32)
    model = bd.load(parse("(float[n] x) => (float[n] y, float l) { y = Gelu(x) l = ReduceSum<keepdims=0>(y) }", 29))
    found = bd.Trainer(model, "l", outputs=["y", "grad:x"]).step({"x": x})
    x = x.astype(np.float64)
    cdf, pdf = 0.5 + 0.5 * FUNCTIONS["Erf"](x / 2**0.5), np.exp(-0.5 * x * x) / (2 * np.pi) ** 0.5
    assert np.all(np.abs(found["y"] - x * cdf) <= 4e-7 * np.abs(x))
    np.testing.assert_allclose(found["grad:x"], cdf + x * pdf, rtol=0, atol=5e-7)


def test_integer_division_never_traps():
    runner = bd.Runner(bd.load(parse("(int64[4] a, int64[4] b) => (int64[4] y) { y = Div(a, b) }")))
    y = runner.run({"a": [7, -7, 5, -(2**63)], "b": [-2, 2, 0, -1]})["y"]
    assert y.tolist() == [-3, -3, 0, -(2**63)]
