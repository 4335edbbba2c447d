"""A quantized product whose result, or whose input's gradient, the next operation reads in groups."""

import numpy as np
import pytest

import benday as bd
from support.helpers import assert_close, normal, run_onnxruntime


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 6)])
def test_each_group_gets_its_own_weights(bits, group, tmp_path):
    b, width = bd.Builder(), 96
    factors = normal(width // group, 1)

    def scaled_by_group(x):
        return b.op.Reshape(b.op.Reshape(x, [5, -1, group]) * factors, [5, width])

    product = scaled_by_group(b.input("x", np.float32, [5, width])) @ b.parameter("w", normal(width, width))
    y = b.op.Add(scaled_by_group(product), b.parameter("bias", np.zeros(width, np.float32)), name="y")
    model, x = bd.quantize(b.build(y), bits=bits), normal(5, width)
    model.save(tmp_path / "model.onnx")

    # The model is linear, so onnxruntime's results for unit vectors are its matrix.
    units = np.eye(100, width, dtype=np.float32).reshape(-1, 5, width)
    matrix = np.concatenate([run_onnxruntime(tmp_path / "model.onnx", {"x": rows})["y"] for rows in units])[:width]
    found = bd.Trainer(model, bd.MSE("y", None, reduction="sum"), outputs=["y", "grad:x"]).step({"x": x})
    assert_close(found["y"], x @ matrix, 1e-4)
    assert_close(found["grad:x"], 2 * x @ matrix @ matrix.T, 1e-4)
