import numpy as np
import onnx
import pytest

import benday as bd
from support.helpers import assert_same, labelled, normal, numeric_gradient, parse, perceptron, run_onnxruntime
from support.internals import engine_of
from support.quantized_forms import FORMS
from support.text_models import transformer

GRAPHS = {
    "gemm": "t = Transpose(x) y = Gemm <transA = 1, transB = 1, alpha = 0.5> (t, w)",
    "behind a transpose": "t = Transpose(w) y = MatMul(x, t)",
    "used twice": "h = MatMul(x, w) r = Tanh(h) y = MatMul(r, w)",
    "used both ways": "h = MatMul(x, w) y = Gemm <transB = 1> (h, w)",
    "also read whole": "h = MatMul(x, w) s = ReduceSum(w) y = Add(h, s)",
    "in a branch": "y = If(yes) <then_branch = t () => (float[] a) { a = MatMul(x, w) }, "
    "else_branch = e () => (float[] b) { b = Neg(x) }>",
}
STAY_AS_NODES = ("used both ways", "also read whole")


def trained_and_exported(model, batch, loss, path):
    trainer = bd.Trainer(model, loss, bd.Adam(lr=0.02))
    losses = [trainer.step(batch)["loss"] for _ in range(4)]
    assert losses[-1] < losses[0]
    trainer.export(path)
    expected = trainer.evaluate(batch)
    assert_same(run_onnxruntime(path, batch), {name: expected[name] for name in model.outputs}, rtol=1e-4, atol=1e-4)
    return onnx.load(path)


@pytest.mark.parametrize("name", GRAPHS)
def test_export_merges_what_it_can(name, tmp_path):
    proto = parse(f"(float[3,6] x) => (float[3,6] y) {{ {GRAPHS[name]} }}", w=normal(6, 6), yes=True)
    base, batch = bd.load(proto), {"x": normal(3, 6)}
    model = bd.lora(base, rank=2, targets="w")
    assert list(base.parameters) == ["w"]
    assert_same(bd.Runner(model).run(batch), bd.Runner(base).run(batch), atol=1e-6)
    model.save(tmp_path / "adapted.onnx")  # with its adapters, which a later export still merges
    exported = trained_and_exported(bd.load(tmp_path / "adapted.onnx"), batch, bd.MSE("y", None), tmp_path / "m.onnx")
    if name not in STAY_AS_NODES:
        assert [node.op_type for node in exported.graph.node] == [node.op_type for node in proto.graph.node]
        assert list(bd.load(exported).parameters) == ["w"]
    assert np.array_equal(bd.load(exported).arrays["w"], base.parameters["w"]) == (name in STAY_AS_NODES)


@pytest.mark.parametrize("form", ["per column", "int4 blocks", "4 bits"])
def test_a_quantized_base_keeps_its_adapters_as_nodes(form, tmp_path):
    nodes, constants = FORMS[form]
    base = bd.load(parse(f"(float[n,40] h) => (float[n,6] y) {{ {nodes} }}", **constants))
    exported = trained_and_exported(bd.lora(base), {"h": normal(5, 40)}, bd.MSE("y", None), tmp_path / "m.onnx")
    assert {name: each.shape for name, each in bd.load(exported).parameters.items()} == {
        "q.lora_A": (40, 8),
        "q.lora_B": (8, 6),
    }


def test_gradients_and_scale():
    trainer, batch = (
        bd.Trainer(bd.lora(perceptron(np.float64), rank=2, alpha=3), bd.CrossEntropy("logits")),
        labelled(dtype=np.float64),
    )
    trainer.parameters["first.lora_B"] = up = normal(2, 7, dtype=np.float64)
    plain = bd.Trainer(perceptron(np.float64), bd.CrossEntropy("logits"))
    weight = plain.parameters["first.weight"]

    def loss_with(down):
        plain.parameters["first.weight"] = weight + 1.5 * down @ up
        return plain.evaluate(batch)["loss"]

    expected = numeric_gradient(loss_with, trainer.parameters["first.lora_A"])
    np.testing.assert_allclose(trainer.gradients(batch)["first.lora_A"], expected, rtol=1e-5, atol=1e-8)


def test_the_base_has_no_gradient_state_or_copy():
    base = perceptron(inputs=512, hidden=512)
    trainer = bd.Trainer(bd.lora(base, rank=2), bd.CrossEntropy("logits"), threads=1)
    plan, size = trainer.plan(labelled(inputs=512)), base.parameters["first.weight"].nbytes
    assert size < plan.state_bytes < 1.1 * size
    assert max(plan.arena_bytes, engine_of(trainer).store.state.size) < size / 4


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [(None, ["key", "query", "values"]), ("query", ["query"]), (["layer.k*", "*.values.weight"], ["key", "values"])],
)
def test_targets(targets, adapted):
    names = bd.lora(transformer(causal=True), targets=targets).parameters
    assert sorted(names) == [f"layer.{each}.lora_{side}" for each in adapted for side in "AB"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"targets": "quary"}, "layer.query"), ({"rank": 0}, "rank is 0"), ({"targets": 5}, "5 in targets")],
)
def test_bad_arguments(options, message):
    with pytest.raises(bd.InputError, match=message):
        bd.lora(transformer(), **options)


@pytest.mark.parametrize("change", ["reads the weight again", "adapts again"])
def test_a_model_that_is_changed_after_lora_exports_what_it_computes(change, tmp_path):
    model = bd.lora(bd.load(parse("(float[n,3] x) => (float[n,3] h) { h = MatMul(x, w) }", w=normal(3, 3))), rank=2)
    b = bd.Builder(bd.lora(model, rank=1) if change == "adapts again" else model)
    model = b.build(b.op.Identity(b["h"] if change == "adapts again" else b["h"] @ b.op.Transpose(b["w"]), name="y"))
    exported = trained_and_exported(model, {"x": normal(4, 3)}, bd.MSE("y", None), tmp_path / "m.onnx")
    assert (len(exported.graph.initializer) == 1) == (change == "adapts again")


def test_first_values_follow_the_seed():
    first, again, other = (bd.lora(perceptron(), seed=seed).parameters["first.lora_A"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.all(first != other)


def test_only_a_wide_layer_that_comes_last_is_taken_for_a_vocabulary():
    adapted = bd.lora(perceptron(hidden=16_000, classes=3)).parameters
    assert len(adapted) == 4
    assert list(bd.lora(perceptron(classes=16_000)).parameters) == ["first.lora_A", "first.lora_B"]
