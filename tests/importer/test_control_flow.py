"""Loops, branches and functions, against onnxruntime and finite differences."""

import numpy as np
import pytest

import benday as bd
from benday.backends.commands import SPREAD
from support.control_graphs import BODY, CONTROL_GRAPHS, FUNCTIONS, LOOP_CONSTANTS
from support.helpers import assert_same, normal, numeric_gradient, parse, run_onnxruntime
from support.internals import engine_of, stored

X, W = np.array([0.5, -1, 2]), np.array([1.1, 0.7, -1.3])


@pytest.mark.parametrize("name", CONTROL_GRAPHS)
def test_value_and_gradient(name):
    model = parse(f"(double[3] x, double[3] w) => (double[] y) {{ {CONTROL_GRAPHS[name]} }}", **LOOP_CONSTANTS)
    batch = {"x": X, "w": W}
    assert_same(bd.Runner(bd.load(model)).run(batch), run_onnxruntime(model, batch), rtol=1e-9)
    gradients = bd.Trainer(bd.load(model), bd.MSE("y", None)).gradients(batch, wrt=["x", "w"])
    for key, gradient in gradients.items():
        expected = numeric_gradient(
            lambda v, k=key: np.mean(run_onnxruntime(model, batch | {k: v})["y"] ** 2), batch[key]
        )
        np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-8)


def test_a_long_loop_is_not_unrolled():
    def kernels(count):
        model = parse(f"(double[3] x) => (double[] y) {{ {CONTROL_GRAPHS['counted']} }}", five=count, w=W)
        return len(list(bd.Trainer(bd.load(model), bd.MSE("y", None)).plan({"x": X})._schedule.all_entries()))

    assert kernels(100_000) == kernels(5)


def test_each_iteration_draws_its_own_dropout():
    body = f"{BODY}, double[] row) {{ on = Identity(go) next = Identity(h) row = Dropout(h, half, yes) }}"
    text = f'(double[64] x) => (double[] y) {{ last, y = Loop(three, "", x) <{body}> }}'
    y = bd.Runner(bd.load(parse(text, half=0.5, **LOOP_CONSTANTS))).run({"x": np.ones(64)})["y"]
    assert len({row.tobytes() for row in y}) == 3


def test_local_functions_run_train_and_export(tmp_path):
    calls = "h, p = local.Block(x, w) y, q = local.Block <slope = 0.5> (h, v)"
    model = parse(f"(float[n,4] x) => (float[n,4] y) {{ {calls} }} {FUNCTIONS}", w=normal(4, 4), v=normal(4, 4, seed=1))
    batch, loaded = {"x": normal(3, 4)}, bd.load(model)
    assert_same(bd.Runner(loaded).run(batch), run_onnxruntime(model, batch), atol=1e-6)
    trainer = bd.Trainer(loaded, bd.MSE("y", None), bd.SGD(lr=0.1))
    assert trainer.step(batch)["loss"] > trainer.step(batch)["loss"]
    trainer.export(tmp_path / "tuned.onnx")
    np.testing.assert_allclose(
        run_onnxruntime(tmp_path / "tuned.onnx", batch)["y"], trainer.evaluate(batch)["y"], atol=1e-6
    )


def test_a_loop_sums_gradients_in_at_least_32_bits():
    body = "body = b (float16[1] row) => (float16[1] product) { product = Mul(row, w) }"
    text = (
        f"(float16[3000,1] x) => (float16 total) {{ y = Scan <num_scan_inputs = 1, {body}> (x) total = ReduceSum(y) }}"
    )
    trainer = bd.Trainer(bd.load(parse(text, w=np.ones(1, np.float16))), "total")
    assert trainer.gradients({"x": np.ones((3000, 1))})["w"] == 3000


def test_weights_that_only_branches_hold_train():
    arm = "() => (float[] {0}) <float[2] w = {{{1}, 3}}> {{ {0} = Mul(x, w) }}"
    nodes = f"y = If(c) <then_branch = t {arm.format('a', 1)}, else_branch = e {arm.format('b', 2)}>"
    model = bd.load(parse(f"(bool c, float[2] x) => (float[2] y) {{ {nodes} }}"))
    gradients = bd.Trainer(model, bd.MSE("y", None)).gradients({"c": False, "x": [1, 1]})
    assert [each.tolist() for each in gradients.values()] == [[0, 0], [2, 3]]


def test_a_loop_that_carries_nothing_and_passes_no_gradient_gives_zeros():
    body = "body = b (double row) => (double out) { out = Floor(row) }"
    model = parse(f"(double[3] x) => (double[] y) {{ y = Scan <num_scan_inputs = 1, {body}> (x) }}")
    assert bd.Trainer(bd.load(model), bd.MSE("y", None)).gradients({"x": X}, wrt=["x"])["x"].tolist() == [0, 0, 0]


def rows_apart(body):
    text = f"body = b (float[3,40] row, int64 index) => (float[3,40] out) {{ {body} }}"
    graph = f"(float[n,3,40] x, int64[n] at) => (float[n,3,40] y) {{ y = Scan <num_scan_inputs = 2, {text}> (x, at) }}"
    return parse(graph, w=normal(40, 40) / 6), {"x": normal(301, 3, 40), "at": np.arange(301) % 40}


@pytest.mark.parametrize(
    ("body", "is_spread"),
    [
        ("h = MatMul(row, w) s = Softmax(h) t = MatMul(s, w) out = Add(t, h)", True),
        ("h = Gather(w, index) out = Mul(row, h)", False),  # its check must report the first fault
    ],
)
def test_independent_iterations_run_side_by_side(body, is_spread):
    model, batch = rows_apart(body)
    alone, shared = (bd.Trainer(bd.load(model), bd.MSE("y", None), outputs="y", threads=each) for each in (1, 3))
    words, kinds, at = shared.plan(batch)._executable.commands, set(), 0
    while at < len(words):
        kinds.add(words[at])
        at += words[at + 1]
    assert (SPREAD in kinds) == (is_spread and engine_of(shared).store.device.is_host)
    np.testing.assert_allclose(shared.evaluate(batch)["y"], run_onnxruntime(model, batch)["y"], atol=1e-5)
    for _ in range(3):
        assert_same(alone.step(batch), shared.step(batch))
    assert stored(alone) == stored(shared)
