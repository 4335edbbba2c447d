"""Each way of laying out and sharing a matrix product gives NumPy's result, and the same bits on any thread count."""

import numpy as np
import pytest

import benday as bd
from support.helpers import assert_same, normal


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(32, 784, 256), (15, 401, 1103), (29, 193, 131), (33, 400, 250), (250, 800, 40), (530, 64, 200)],
)
def test_a_linear_layer(rows, depth, columns, precision):
    b, x, w = bd.Builder(), normal(rows, depth), normal(columns, depth, seed=1) / depth**0.5
    model = b.build(b.op.Gemm(b.input("x", np.float32, x.shape), b.parameter("w", w), transB=1, name="y"))
    batch = {"x": x, "labels": normal(rows, columns, seed=2)}
    options = {"outputs": ["y", "grad:w", "grad:x"], "precision": precision}
    first, *others = (
        bd.Trainer(model, bd.MSE("y", reduction="sum"), threads=count, **options).step(batch) for count in (1, 2, 3)
    )
    y = x.astype(float) @ w.T
    slope = 2 * (y - batch["labels"])
    for name, expected in {"y": y, "grad:w": slope.T @ x, "grad:x": slope @ w}.items():
        tolerance = 1e-5 if precision == "float32" else 2e-2
        np.testing.assert_allclose(first[name], expected, rtol=0, atol=tolerance * np.abs(expected).max())
    for each in others:
        assert_same(first, each)
