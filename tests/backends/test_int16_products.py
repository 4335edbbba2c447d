"""Products in scaled int16 on data that is hard for them. All cases share one model, and so its kernels."""

import ml_dtypes
import numpy as np
import pytest

import benday as bd
from benday.runtime import machine
from support.helpers import assert_same, normal

ROWS, DEPTH, COLUMNS = 101, 403, 75


@pytest.fixture(autouse=True)
def int16(monkeypatch):
    monkeypatch.setattr(machine, "bfloat16_method", lambda: "int16")


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


def error_of(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def products(x, w, slope, threads=1):
    """Returns x @ w, and the gradients of x and w for that of the result."""
    b = bd.Builder()
    y = b.op.Gemm(b.input("x", np.float32, x.shape), b.parameter("w", np.zeros_like(w)), name="y", transB=0)
    loss = b.op.ReduceSum(y * 2 * b.input("slope", np.float32, y.shape), keepdims=0, name="loss")
    outputs = ["y", "grad:w", "grad:x"]
    trainer = bd.Trainer(b.build(y, loss), "loss", outputs=outputs, precision="bfloat16", threads=threads)
    trainer.parameters["w"] = w
    batch = {"x": x, "slope": slope / 2}
    assert any("core_i16" in source for source in trainer.plan(batch)._executable.sources)
    return trainer.step(batch)


def exactly(x, w, slope):
    x, w, slope = (array.astype(np.float64) for array in (x, w, slope))
    return {"y": x @ w, "grad:w": x.T @ slope, "grad:x": slope @ w.T}


def operands():
    return normal(ROWS, DEPTH), normal(DEPTH, COLUMNS, seed=1), rounded(normal(ROWS, COLUMNS, seed=2))


def large_channels(x, w, slope, factor):
    """As in a language model, with weights so small that the result stays the same."""
    x[:, [5, 200, 390]] *= factor
    w[[5, 200, 390]] /= factor


def large_weights(x, w, slope, factor):
    large_channels(x, w, slope, 1 / factor)


def one_large_token(x, w, slope, factor):
    """As an attention sink has, in a few features. Its gradient is small."""
    x[7, [3, 77]] *= factor
    slope[7] /= factor


def one_large_gradient(x, w, slope, factor):
    slope[50, 9] *= factor
    x[50] /= factor
    w[:, 9] /= factor


@pytest.mark.parametrize("factor", [2.0**5, 2.0**9, 2.0**15])
@pytest.mark.parametrize("plant", [large_channels, large_weights, one_large_token, one_large_gradient])
def test_outliers_cost_no_more_than_rounding_to_bfloat16(plant, factor):
    x, w, slope = operands()
    plant(x, w, slope, factor)
    found, exact, usual = products(x, w, slope), exactly(x, w, slope), exactly(rounded(x), rounded(w), slope)
    assert_same(found, products(x, w, slope, threads=3))
    for name in exact:  # autocast's results are all bfloat16
        assert error_of(found[name], exact[name]) <= error_of(rounded(usual[name]), exact[name]), name


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(sign):
    """Rows and columns are parallel, which is where the Cauchy-Schwarz bound is reached."""
    line = np.abs(normal(DEPTH))
    x, w, slope = np.tile(line, (ROWS, 1)), sign * np.tile(line[:, None], COLUMNS), np.ones((ROWS, COLUMNS), np.float32)
    found, exact = products(x, w, slope), exactly(x, w, slope)
    for name in exact:
        np.testing.assert_allclose(found[name], exact[name], rtol=2**-8, atol=1e-3 * np.abs(exact[name]).max())


@pytest.mark.parametrize("size", [1e-30, 1e-20, 1e20, 1e30])
def test_numbers_whose_squares_are_out_of_range(size):
    x, w, slope = operands()
    x *= np.float32(size)
    x[3] = 0
    found, exact = products(x, w, slope), exactly(x, w, slope)
    assert error_of(found["grad:w"], exact["grad:w"]) < 5e-4
    assert error_of(found["y"], exact["y"]) < 2e-3
    assert not found["y"][3].any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_reaches_its_own_row_and_column(bad):
    x, w, _ = operands()
    b = bd.Builder()
    # Zero in the denominator makes it, since inputs and weights are checked.
    inputs = [b.input(name, np.float32, array.shape) for name, array in zip("xwuv", (x, w, x, w), strict=True)]
    y = b.op.MatMul(inputs[0] / inputs[2], inputs[1] / inputs[3], name="y")
    loss = b.op.ReduceSum(b.parameter("unused", np.ones(1, np.float32)), keepdims=0, name="loss")
    trainer = bd.Trainer(b.build(y, loss), "loss", outputs=["y"], precision="bfloat16")
    u, v = np.ones_like(x), np.ones_like(w)
    u[100, 402], v[17, 40] = 0, 0
    x[100, 402] = w[17, 40] = 0 if np.isnan(bad) else 1
    expected = np.ones((ROWS, COLUMNS), bool)
    expected[100], expected[:, 40] = False, False
    np.testing.assert_array_equal(np.isfinite(trainer.step({"x": x, "w": w, "u": u, "v": v})["y"]), expected)
