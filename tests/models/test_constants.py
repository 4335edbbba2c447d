"""Which tensors train, in files that no longer say which are constants."""

import numpy as np
import pytest
from onnx import helper

import benday as bd
from support import SUPPORT
from support.helpers import normal, parse, run_onnxruntime

ANGLES = np.outer(np.arange(8), 100.0 ** -np.linspace(0, 1, 8))
ONE, TRIANGLE = np.full(1, 0.5, "f"), np.tri(8, dtype="f")
CONSTANTS = {
    "a mask's value": ("k = Less(x, h) y = Where(k, c, h)", ONE * -np.inf),
    "a mask's zero": ("k = Less(x, h) y = Where(k, c, h)", ONE * 0),
    "an additive mask": ("y = Add(h, c)", (1 - TRIANGLE) * np.finfo("f").min),
    "a mild additive mask": ("y = Add(h, c)", (TRIANGLE - 1)[None] * 1e4),
    "a mask of ones": ("y = Mul(h, c)", TRIANGLE),
    "a shared number": ("a = Add(h, c) t = Tanh(a) y = Add(t, c)", ONE.reshape(1, 1)),
    "a floor": ("y = Max(h, c)", ONE),
    "cosines": ("y = Mul(h, c)", np.cos(ANGLES).astype("f")[None]),
    "scaled sines, looked up": ("g = Gather(c, places) y = Mul(h, g)", 1.2 * np.sin(ANGLES).astype("f")),
    "a weight's scales": ("f = Cast <to = 1> (bytes) s = Mul(f, c) y = MatMul(h, s)", np.abs(normal(8))),
}
PARAMETERS = {
    "the bias of one output": ("m = MatMul(h, column) y = Add(m, c)", ONE),
    "a shared slope": ("a = PRelu(h, c) y = PRelu(a, c)", ONE),
    "a gate": ("y = Mul(h, c)", ONE),
    "positions that were learned": ("y = Add(h, c)", normal(8, 8)),
    "positions that start at zero": ("y = Add(h, c)", np.zeros((8, 8), "f")),
    "a triangular layer": ("y = MatMul(h, c)", TRIANGLE),
    "a table that counts up": ("g = Gather(c, places) y = Mul(h, g)", np.arange(64, dtype="f").reshape(8, 8)),
}


def with_tensor(nodes, c):
    others = {"w": normal(8, 8), "column": normal(8, 1), "places": np.arange(8), "bytes": np.eye(8, dtype=np.int8)}
    return parse(f"(float[8,8] x) => (float y) {{ h = MatMul(x, w) {nodes} }}", c=c, **others)


@pytest.mark.parametrize("case", [*CONSTANTS, *PARAMETERS])
def test_constants_do_not_train_and_their_look_alikes_do(case):
    parameters = bd.load(with_tensor(*(CONSTANTS | PARAMETERS)[case])).parameters
    assert ("w" in parameters, "c" in parameters) == (True, case in PARAMETERS)


@pytest.mark.parametrize(
    "name",
    ["/attention/Constant_3_output_0", "const_fold_opt__7", "auto.cast.74", "p2o.Mul.3", "eager_tmp_5", "model/mul/y"],
)
def test_a_number_with_a_tools_name_does_not_train(name):
    model = with_tensor("y = Mul(h, c)", ONE)
    model.graph.initializer[0].name = model.graph.node[1].input[1] = name
    assert list(bd.load(model).parameters) == ["w"]


def in_constant_nodes(model, *names):
    for tensor in [each for each in model.graph.initializer if each.name in names]:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        model.graph.initializer.remove(tensor)
    return model


def two_layers():
    text = "(float[n,4] x) => (float[n,2] y) { h = MatMul(x, w) r = Max(h, c) m = MatMul(r, v) y = Add(m, b) }"
    return parse(text, w=normal(4, 3), c=ONE, v=normal(3, 2, seed=1), b=normal(2))


def test_weights_in_constant_nodes_train_as_initializers_do_and_are_written_back(tmp_path):
    batch, results = {"x": normal(9, 4), "labels": normal(9, 2)}, []
    for model in (two_layers(), in_constant_nodes(two_layers(), *"wcvb")):
        trainer = bd.Trainer(bd.load(model), bd.MSE("y"), bd.SGD(lr=0.1))
        trainer.step(batch)
        trainer.export(tmp_path / "out.onnx")
        results.append(run_onnxruntime(tmp_path / "out.onnx", batch)["y"])
    np.testing.assert_array_equal(*results)
    assert not np.allclose(results[0], run_onnxruntime(two_layers(), batch)["y"])


def test_a_fixed_filter_beside_ordinary_weights_stays_fixed():
    assert list(bd.load(in_constant_nodes(two_layers(), "w")).parameters) == ["v", "b"]


@pytest.mark.parametrize("name", ["constant_as_weight", "weights_as_constants"])
def test_a_checkpoint_resumes_though_its_release_trained_other_tensors(name):
    folder = SUPPORT / "releases" / "c9ce5b5"
    trainer = bd.Trainer(bd.load(folder / f"{name}.onnx"), bd.MSE("y"), bd.Adam(lr=0.1))
    trainer.restore(folder / f"{name}.state")
    batch, recorded = {"x": normal(9, 4), "labels": normal(9, 2)}, np.load(folder / f"{name}.npy")
    np.testing.assert_allclose(trainer.evaluate(batch)["y"], recorded, atol=1e-5)
    assert trainer.step(batch)["loss"] > trainer.evaluate(batch)["loss"]
    assert trainer.step_count == 3
