"""Quantized constants are frozen weights that gradients pass through."""

import numpy as np
import pytest

import benday as bd
from support.helpers import normal, parse, run_onnxruntime
from support.quantized_forms import FORMS, levels, scales


@pytest.mark.parametrize("form", FORMS)
def test_gradients_pass_through(form, tmp_path):
    nodes, constants = FORMS[form]
    proto = parse(
        f"(float[n,40] x) => (float[n,6] y) {{ h = Add(x, shift) {nodes} }}", shift=np.zeros(40, "f"), **constants
    )
    weights, x = run_onnxruntime(proto, {"x": np.eye(40, dtype="f")})["y"], normal(5, 40)
    trainer = bd.Trainer(bd.load(proto), bd.MSE("y", None, reduction="sum"))
    gradients = trainer.gradients({"x": x})
    assert list(gradients) == ["shift"]
    np.testing.assert_allclose(gradients["shift"], (2 * x @ weights @ weights.T).sum(0), rtol=1e-3, atol=1e-3)
    trainer.step({"x": x})
    trainer.export(tmp_path / "tuned.onnx")
    exported = run_onnxruntime(tmp_path / "tuned.onnx", {"x": x})["y"]
    np.testing.assert_allclose(exported, trainer.evaluate({"x": x})["y"], rtol=1e-4, atol=1e-4)


def test_one_weight_is_widened_at_a_time():
    widening = " ".join(f"w{i} = DequantizeLinear(q{i}, s)" for i in range(12))
    layers = " ".join(f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(p{i})" for i in range(12))
    constants = {f"q{i}": levels(np.int8, 256, 256) for i in range(12)}
    text = f"(float[n,256] x) => (float[n,256] h12) {{ {widening} h0 = Add(x, shift) {layers} }}"
    model = bd.load(parse(text, shift=normal(256), s=scales(), **constants))
    plan = bd.Trainer(model, bd.MSE("h12", None), threads=1).plan({"x": normal(2, 256)})
    assert plan.arena_bytes < 2 * 256 * 256 * 4
    assert plan.state_bytes == pytest.approx(12 * 256 * 256, rel=0.01)


def test_quantized_activations_pass_gradients_within_their_range():
    text = "(float[4] x) => (float[4] y) { q = QuantizeLinear(x, s, z) t = Transpose(q) y = DequantizeLinear(t, s, z) }"
    model, batch = bd.load(parse(text, s=np.float32(0.5), z=np.uint8(10))), {"x": [-9, -1.3, 2.2, 500]}
    result = bd.Trainer(model, bd.L1("y", None, reduction="sum"), outputs=["y", "grad:x"]).step(batch)
    assert (result["y"].tolist(), result["grad:x"].tolist()) == ([-5, -1.5, 2, 122.5], [0, -1, 1, 0])


def test_a_dynamically_quantized_file_runs_but_is_told_to_train_its_float_twin():
    nodes = "q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) c = Cast <to = 1> (p) y = Mul(c, s)"
    proto, batch = (
        parse(f"(float[2,8] x) => (float[2,3] y) {{ {nodes} }}", w=levels(np.uint8, 8, 3)),
        {"x": normal(2, 8)},
    )
    np.testing.assert_allclose(bd.Runner(bd.load(proto)).run(batch)["y"], run_onnxruntime(proto, batch)["y"], rtol=1e-6)
    with pytest.raises(bd.ModelError, match=r"dynamically quantized.*float twin"):
        bd.Trainer(bd.load(proto), bd.MSE("y"))
