"""Users' own ops, against standard spellings, finite differences and onnxruntime."""

import runpy
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper

import benday as bd
from support import ROOT
from support.export_cases import LOSS, assert_learns_as_in_python
from support.helpers import (
    assert_same,
    command_in_new_process,
    labelled,
    normal,
    numeric_gradient,
    parse,
    run_onnxruntime,
)

EXAMPLE, DOMAIN, BATCH = ROOT / "examples" / "own_ops.py", "com.example", labelled()


@pytest.fixture(autouse=True)
def example(forget_own_ops):
    runpy.run_path(EXAMPLE)


def network(middle, dtype=np.float32):
    b = bd.Builder()
    h = b.input("x", dtype, ["batch", 5]) @ b.parameter("first", normal(5, 7, dtype=dtype))
    return b.build(b.op.MatMul(middle(b.op, h), b.parameter("second", normal(7, 3, dtype=dtype) / 3), name="logits"))


def gradients_of(middle, **settings):
    return bd.Trainer(network(middle), LOSS, **settings).gradients(BATCH)


@pytest.mark.parametrize("patterns", ["none", "default"])
def test_an_op_trains_as_its_standard_twin_does(patterns):
    own = gradients_of(lambda op, h: op.Leaky(h, alpha=0.25), patterns=bd.Patterns(patterns))
    assert_same(own, gradients_of(lambda op, h: op.LeakyRelu(h, alpha=0.25)), atol=1e-6)


def test_it_fuses():
    plan = bd.Runner(network(lambda op, h: op.Leaky(h))).plan({"x": BATCH["x"]}).to_json()
    assert [each["ops"] for each in plan["kernels"] if each["tasks"]] == [["MatMul", "Leaky"], ["MatMul"]]


def test_gradient_reversal():
    plain, found = gradients_of(lambda op, h: h), gradients_of(lambda op, h: op.ReverseGradient(h, strength=0.5))
    assert_same(found, {"first": plain["first"] * -0.5, "second": plain["second"]}, atol=1e-6)


def test_rounding_with_a_straight_through_gradient():
    rounded = np.round(BATCH["x"] @ normal(5, 7))
    scores = np.exp(rounded @ normal(7, 3) / 3)
    by_logits = (scores / scores.sum(1, keepdims=True) - np.eye(3)[BATCH["labels"]]) / 6
    expected = {"first": BATCH["x"].T @ by_logits @ normal(7, 3).T / 3, "second": rounded.T @ by_logits}
    assert_same(gradients_of(lambda op, h: op.StraightRound(h)), expected, atol=1e-5)


def polar(op, x, y, gain=None, *, axes):
    return op.Leaky(x * op.Cos(y), alpha=0.5) * (gain or 1), op.ReduceSum(x * op.Sin(y), axes=axes)


def test_several_inputs_and_outputs_and_an_op_within(tmp_path):
    bd.define_op("Polar", polar, domain="other")

    def middle(op, h):
        first, second = op.Polar(h, op.Tanh(h), 2, axes=[1])
        return first + second + op.Polar(first, h, None, axes=[0])[1] + op.Leaky(h)

    model = network(middle, np.float32)
    model.save(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert_same(bd.Runner(model).run(BATCH), run_onnxruntime(tmp_path / "model.onnx", BATCH), atol=1e-5)
    trainer, batch = bd.Trainer(network(middle, np.float64), LOSS), labelled(dtype=np.float64)
    expected = numeric_gradient(lambda x: trainer.evaluate(batch | {"x": x})["loss"], batch["x"])
    np.testing.assert_allclose(trainer.gradients(batch, "x")["x"], expected, atol=1e-7)


def test_a_gradient_function_gets_zeros_for_an_unused_output():
    def gradient(op, inputs, outputs, gradients):
        return gradients[0] * outputs[0] + gradients[1] * inputs[1], None

    bd.define_op("Pair", lambda op, x, y: (op.Exp(x), x * y), gradient, domain=DOMAIN)
    assert_same(gradients_of(lambda op, h: op.Pair(h / 4, h)[0]), gradients_of(lambda op, h: op.Exp(h / 4)), atol=1e-6)


def test_a_file_keeps_its_gradient_only_where_the_op_is_defined(tmp_path, forget_own_ops):
    trainer = bd.Trainer(network(lambda op, h: op.StraightRound(op.Leaky(h, alpha=0.3)) + op.Leaky(h)), LOSS)
    trainer.step(BATCH)
    trainer.export(path := tmp_path / "tuned.onnx")
    logits = trainer.evaluate({"x": BATCH["x"]})
    assert_same(run_onnxruntime(path, BATCH), logits, atol=1e-5)
    assert_same(bd.Trainer(bd.load(path), LOSS).gradients(BATCH), trainer.gradients(BATCH))
    bd.load(path).save(tmp_path / "again.onnx")
    assert list(onnx.load(tmp_path / "again.onnx").functions) == list(onnx.load(path).functions)
    forget_own_ops()
    assert_same(bd.Runner(bd.load(path)).run(BATCH), logits, atol=1e-6)
    with pytest.warns(UserWarning, match="'StraightRound' had a gradient of its own"):
        bd.Trainer(bd.load(path), LOSS)


def poparts_file():
    """Its tutorial op has a standard op's name, and no function."""
    model = parse("(float[n,5] x) => (float[n,3] logits) { h = MatMul(x, w) logits = Relu(h) }", w=normal(5, 3))
    model.graph.node[1].CopyFrom(helper.make_node("LeakyRelu", ["h"], ["logits"], domain="custom.ops", alpha=0.5))
    model.opset_import.append(helper.make_opsetid("custom.ops", 1))
    return model


def test_an_op_with_a_standard_name():
    with pytest.raises(bd.ModelError, match=r"custom\.ops\.LeakyRelu.*define_op"):
        bd.Runner(bd.load(poparts_file())).run(BATCH)
    with pytest.warns(UserWarning, match="domain='custom.ops'"):
        bd.define_op("LeakyRelu", lambda op, x, alpha: op.LeakyRelu(x, alpha=alpha) + 1, domain="custom.ops")
    h = BATCH["x"] @ normal(5, 3)
    assert_same(bd.Runner(bd.load(poparts_file())).run(BATCH), {"logits": np.maximum(h, h / 2) + 1}, atol=1e-6)
    own = gradients_of(lambda op, h: op.LeakyRelu(h, alpha=0.5, domain="custom.ops"))
    assert_same(own, gradients_of(lambda op, h: op.LeakyRelu(h, alpha=0.5) + 1), atol=1e-6)


def test_within_a_loop(tmp_path):
    body = "body = b (float[5] row) => (float[3] out) { h = MatMul(row, w) out = Relu(h) }"
    model = parse(
        f"(float[n,5] x) => (float[n,3] logits) {{ logits = Scan <num_scan_inputs = 1, {body}> (x) }}", w=normal(5, 3)
    )
    model.graph.node[0].attribute[1].g.node[1].CopyFrom(
        helper.make_node("ReverseGradient", ["h"], ["out"], domain=DOMAIN)
    )
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    trainer = bd.Trainer(bd.load(model), LOSS, bd.SGD(lr=0.1))
    assert trainer.step(BATCH)["loss"] < trainer.step(BATCH)["loss"]
    trainer.export(tmp_path / "tuned.onnx")
    assert_same(run_onnxruntime(tmp_path / "tuned.onnx", BATCH), trainer.evaluate({"x": BATCH["x"]}), atol=1e-6)


class RoundsThrough(bd.Pattern):
    def matches(self, op):
        return op.type == "Round"

    def apply(self, op, rewriter):
        rewriter.replace(op, rewriter.op.StraightRound(rewriter.op.Leaky(op.inputs[0], alpha=1)))


def test_a_pattern_emits_it():
    found = gradients_of(lambda op, h: op.Round(h), patterns=bd.Patterns(enable=[RoundsThrough()]))
    assert_same(found, gradients_of(lambda op, h: op.StraightRound(h)), atol=1e-6)


def test_a_changed_definition_meets_no_stale_image():
    bd.define_op("Scale", lambda op, x: x * 2, domain=DOMAIN)
    runner = bd.Runner(model := network(lambda op, h: op.Scale(h)))
    doubled = runner.run({"x": BATCH["x"]})["logits"]
    bd.define_op("Scale", lambda op, x: x * 4, domain=DOMAIN)
    for each in (runner, bd.Runner(model)):
        np.testing.assert_array_equal(each.run({"x": BATCH["x"]})["logits"], doubled * 2)


@pytest.mark.parametrize("domain", ["", "ai.onnx", "ai.onnx.ml", "com.microsoft"])
def test_a_built_in_cannot_be_redefined(domain):
    with pytest.raises(bd.InputError, match="built in"):
        bd.define_op("Relu", lambda op, x: x, domain=domain)


@pytest.mark.parametrize(
    ("forward", "gradient", "words"),
    [
        (lambda op, x: x, lambda op, i, o, g: (g[0], g[0]), "returns 2 gradients for 1 inputs"),
        (lambda op, x: x, lambda op, i, o, g: op.ReduceSum(g[0], axes=[0]), r"returns .*\[1, ?7\] for input 0"),
        (lambda op, x: x, lambda op, i, o, g: op.Cast(g[0], to=np.float64), "returns float64"),
        (lambda op, x: x, lambda op, i, o, g: 1.0, "gradient function of Odd.*must return a tensor"),
        (lambda op, x: x, lambda op, g: g, "gradient function of Odd.*TypeError"),
        (lambda op, x: None, None, "forward function of Odd.*returns None"),
        (lambda op, x: op.Nope(x), None, "forward function of Odd.*no op 'Nope'"),
        (lambda op, x: x + op.RandomNormalLike(x), None, "random numbers"),
        (lambda op, x: x / x.shape[0], None, "forward function of Odd"),
    ],
)
def test_a_bad_definition_is_a_clear_error(forward, gradient, words):
    bd.define_op("Odd", forward, gradient, domain=DOMAIN)
    with pytest.raises(bd.ModelError, match=words):
        gradients_of(lambda op, h: op.Odd(h))


def mixed(op, h):
    return op.ReverseGradient(op.Leaky(h, alpha=0.1), strength=0.1) + op.Tanh(h)


@pytest.mark.slow
def test_on_a_card_and_in_c(card, tmp_path):
    assert_same(gradients_of(mixed, device="cuda"), gradients_of(mixed), atol=1e-5)
    assert_learns_as_in_python(
        lambda: bd.Trainer(network(mixed), LOSS), lambda seed: labelled(seed=seed), tmp_path, steps=4
    )


@pytest.mark.slow
def test_a_plugin_brings_it_to_the_command_line(tmp_path):
    network(lambda op, h: op.StraightRound(h)).save(tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **labelled(40))
    run = partial(command_in_new_process, cwd=tmp_path)  # this one has imported the example already
    trained = run("train", "model.onnx", "data.npz", "-o", "tuned.onnx", "--optimizer", "sgd", "--plugin", EXAMPLE)
    assert trained.returncode == 0, trained.stderr
    assert not np.array_equal(bd.load(tmp_path / "tuned.onnx").parameters["first"], normal(5, 7))
    assert "define_op" in run("inspect", "model.onnx").stdout
    assert "define_op" not in run("inspect", "model.onnx", "--plugin", EXAMPLE).stdout


def test_one_name_in_two_domains():
    bd.define_op("Leaky", lambda op, x: x * 0.5, domain="other")
    with pytest.raises(bd.InputError, match="Choose one with domain="):
        network(lambda op, h: op.Leaky(h))
    found = gradients_of(lambda op, h: op.Leaky(op.Leaky(h, domain="other"), domain=DOMAIN))
    assert_same(found, gradients_of(lambda op, h: op.LeakyRelu(h * 0.5)), atol=1e-6)
