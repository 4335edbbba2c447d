import numpy as np
import onnx
import pytest

import benday as bd
from support.helpers import assert_same, normal, perceptron, run_onnxruntime


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_what_it_builds_is_ordinary_onnx(opset, tmp_path):
    b = bd.Builder(opset=opset)
    x, w = b.input("x", "float32", ["batch", 4]), b.parameter("w", normal(4, 6))
    left, right = b.op.Split(-(x @ w), split=[2, 4], axis=1)
    joined = b.op.Concat(1 - left / 2, abs(right) ** 2 * np.arange(4), axis=1, name="joined")
    model = b.build(b.op.ReduceSum(joined, axes=[1], keepdims=0, name="y"), joined)
    assert model.outputs == {"y": (np.float32, ("batch",)), "joined": (np.float32, ("batch", 6))}
    model.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    batch = {"x": normal(3, 4)}
    product = -batch["x"] @ normal(4, 6)
    expected = np.concatenate([1 - product[:, :2] / 2, product[:, 2:] ** 2 * np.arange(4)], 1)
    for results in (bd.Runner(model).run(batch), run_onnxruntime(tmp_path / "m.onnx", batch)):
        assert_same(results, {"y": expected.sum(1), "joined": expected}, rtol=1e-5)


def test_extending_leaves_the_original_alone_and_a_scalar_parameter_survives_saving(tmp_path):
    original = perceptron()
    b = bd.Builder(original)
    b.build(b.op.Mul(b["hidden"], b.parameter("gain", 2.0), name="y")).save(tmp_path / "m.onnx")
    assert list(original.outputs) == ["logits"]
    assert set(bd.load(tmp_path / "m.onnx").parameters) - set(original.parameters) == {"gain"}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda b: b["hiden"], "'hidden'"),
        (lambda b: b.op.Rellu(b["x"]), "'Relu'"),
        (lambda b: b.op.Softmax(b["x"], axes=1), "'axis'"),
        (lambda b: b["x"] @ b["second.weight"], "MatMul"),
        (lambda b: b.parameter("x", [1.0]), "taken"),
        (lambda b: b["x"] + bd.Builder().input("z", np.float32, [1]), "not a tensor of this builder"),
        (lambda b: b.input("i", np.int64, [2]) * 0.5, "Cast"),
    ],
)
def test_mistakes_are_named_where_they_are_made(misuse, message):
    with pytest.raises(bd.Error, match=message):
        misuse(bd.Builder(perceptron()))
