"""The forms that keep unusual families fast, each against the plain one."""

from dataclasses import replace

import numpy as np
import pytest

import benday as bd
from benday.backends.cpu.backend import TARGET
from benday.ir.nodes import Contraction, PackedProduct, WinogradTransform
from benday.runtime import machine
from support.helpers import assert_same, normal, numeric_gradient, parse, run_onnxruntime
from support.switching import on_and_off

pytestmark = pytest.mark.slow

SQUARES = bd.MSE("y")


def nodes_of(plan, kind):
    return [node for entry in plan._schedule.all_entries() for node in entry.nodes if isinstance(node, kind)]


def with_and_without(monkeypatch, model, batch, **switched_off):
    """The two plans, once their gradients are seen to agree."""
    trainers = [bd.Trainer(model, SQUARES)]
    monkeypatch.setattr(machine, "TARGET", replace(TARGET, **switched_off))
    trainers.append(bd.Trainer(model, SQUARES))
    assert_same(*(each.gradients(batch) for each in trainers), rtol=1e-4, atol=1e-6)
    return [each.plan(batch) for each in trainers]


def normalized_in_groups(shape, flat, ending="m = Mul(r, scale) y = Add(m, bias)", offset=0):
    """As PyTorch's exporters spell it."""
    nodes = "h = Add(x, shift) f = Reshape(h, flat) n = InstanceNormalization(f, own, lift) r = Reshape(n, whole)"
    by_channel = {name: normal(shape[1], 1, 1, seed=seed) for seed, name in enumerate(("scale", "bias", "shift"))}
    by_group = {name: normal(flat[1], seed=seed) for seed, name in enumerate(("own", "lift"))}
    constants = {"flat": flat, "whole": shape, "wide": normal(*shape[2:]), **by_channel, **by_group}
    batch = {"x": normal(*shape) + offset, "labels": normal(*shape, seed=1)}
    return parse(f"(float[] x) => (float[] y) {{ {nodes} {ending} }}", **constants), batch


@pytest.mark.parametrize(
    ("shape", "flat", "ending", "count"),
    [
        ((2, 6, 5, 3), (0, 2, -1), "m = Mul(r, scale) y = Add(m, bias)", 1),
        ((2, 6, 64, 65), (0, 3, -1), "m = Mul(r, scale) y = Add(m, bias)", 1),
        ((2, 6, 5, 3), (0, 6, -1), "y = Mul(r, wide)", 1),
        ((2, 6, 4, 3), (0, 4, -1), "y = Mul(r, scale)", 0),
        ((2, 6, 5, 3), (1, 2, -1), "y = Mul(r, scale)", 0),
    ],
)
def test_group_normalization(shape, flat, ending, count):
    proto, batch = normalized_in_groups(shape, flat, ending)
    on, _ = on_and_off("RecognizeGroupNorm", bd.load(proto), SQUARES, batch)
    assert on.applied["RecognizeGroupNorm"] == count
    assert_same(bd.Runner(bd.load(proto)).run({"x": batch["x"]}), run_onnxruntime(proto, batch), atol=2e-5)


def test_a_large_mean_does_not_swallow_the_variance_of_a_group():
    proto, batch = normalized_in_groups((2, 6, 64, 65), (0, 3, -1), "y = Identity(r)", offset=3000)
    groups = (batch["x"] + normal(6, 1, 1, seed=2)).astype(float).reshape(2, 3, -1)
    unit = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)
    expected = (unit * normal(3)[:, None] + normal(3, seed=1)[:, None]).reshape(batch["x"].shape)
    np.testing.assert_allclose(bd.Runner(bd.load(proto)).run({"x": batch["x"]})["y"], expected, atol=2e-3)


def test_a_convolution_gets_its_channels_last_whatever_comes_before():
    nodes = "f = Reshape(x, flat) s = Softmax(f) r = Reshape(s, whole) y = Conv(r, w)"
    shape, weights = (4, 48, 18, 18), normal(48, 48, 3, 3)
    proto = parse(f"(float[] x) => (float[] y) {{ {nodes} }}", flat=[4, 48, -1], whole=shape, w=weights)
    runner, batch = bd.Runner(bd.load(proto)), {"x": normal(*shape)}
    assert_same(runner.run(batch), run_onnxruntime(proto, batch), atol=1e-5)
    transforms = [node for node in nodes_of(runner.plan(batch), WinogradTransform) if len(node.write.shape) == 6]
    assert {node.reads[0].strides[1] for node in transforms} == {1}


@pytest.mark.parametrize(("groups", "inputs", "outputs", "count"), [(8, 4, 4, 1), (6, 3, 5, 1), (7, 4, 4, 0)])
def test_narrow_groups_are_joined(groups, inputs, outputs, count):
    text = f"(float[] x) => (float[] y) {{ h = Mul(x, s) y = Conv <group = {groups}> (h, w) }}"
    proto = parse(text, s=normal(groups * inputs, 1, 1), w=normal(groups * outputs, inputs, 3, 2))
    batch = {"x": normal(2, groups * inputs, 7, 5), "labels": normal(2, groups * outputs, 5, 4)}
    assert on_and_off("JoinGroups", bd.load(proto), SQUARES, batch)[0].applied["JoinGroups"] == count


@pytest.mark.parametrize("shape", [(3, 5, 62, 72), (1, 2, 2 + 83, 2 + 101), (13, 3, 30, 30)])
def test_a_deep_product_is_summed_in_parts(shape, monkeypatch):
    model = bd.load(parse("(float[] x) => (float[] y) { y = Conv(x, w) }", w=normal(9, shape[1], 3, 3)))
    batch = {"x": normal(*shape), "labels": normal(shape[0], 9, shape[2] - 2, shape[3] - 2)}
    plans = with_and_without(monkeypatch, model, batch, shortest_product_part=np.inf)
    on, off = (max(node.reads[0].size // node.write.size for node in nodes_of(each, Contraction)) for each in plans)
    assert on < off if shape[0] == 3 else on == off  # the others have no factor to cut by


def recurrent(kind, gates, dtype, hidden, steps, **attributes):
    listed = ", ".join(f"{name} = {value}" for name, value in {"hidden_size": hidden, **attributes}.items())
    name = "float" if dtype == np.float32 else "double"
    shapes = {"w": (1, gates * hidden, 3), "r": (1, gates * hidden, hidden), "b": (1, 2 * gates * hidden)}
    weights = {key: normal(*shape, dtype=dtype) / hidden**0.5 for key, shape in shapes.items()}
    model = bd.load(parse(f"({name}[] x) => ({name}[] y) {{ y = {kind} <{listed}> (x, w, r, b) }}", **weights))
    return model, {"x": normal(steps, 2, 3, dtype=dtype), "labels": normal(steps, 1, 2, hidden, dtype=dtype)}


CELLS = [("LSTM", 4, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1, "direction": '"reverse"'})]


@pytest.mark.parametrize(("kind", "gates", "attributes"), CELLS)
def test_the_weights_gradient_leaves_the_loop_and_no_product_is_repeated(kind, gates, attributes):
    model, batch = recurrent(kind, gates, np.float64, 5, 4, **attributes)
    trainer, weights = bd.Trainer(model, SQUARES), model.parameters["r"].copy()
    found = trainer.gradients(batch)["r"]

    def loss_at(values):
        trainer.parameters["r"] = values
        return trainer.evaluate(batch)["loss"]

    np.testing.assert_allclose(found, numeric_gradient(loss_at, weights), rtol=1e-5, atol=1e-9)
    loops = (entry.bodies[0] for entry in trainer.plan(batch)._schedule.entries if entry.bodies)
    forward, backward = (sum(isinstance(node, Contraction) for e in each.entries for node in e.nodes) for each in loops)
    assert forward == backward


@pytest.mark.parametrize(("kind", "gates", "attributes"), CELLS)
def test_a_loop_packs_its_matrix_once(kind, gates, attributes, monkeypatch):
    layer = recurrent(kind, gates, np.float32, 64, 40, **attributes)
    on, off = (nodes_of(plan, PackedProduct) for plan in with_and_without(monkeypatch, *layer, most_rows_for_panels=0))
    assert on and not off
