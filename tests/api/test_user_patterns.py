"""Patterns from outside: the view that they see, the rewriter, the searches, and what happens when they go wrong."""

import numpy as np
import pytest

import benday as bd
from support.helpers import labelled, normal, parse, perceptron

RELU = "(float[2] x) => (float[2] y) { [act] r = Relu(x) y = Abs(r) }"


class ReluToNeg(bd.Pattern):
    def matches(self, op):
        return op.type == "Relu"

    def apply(self, op, rewriter):
        rewriter.replace(op, rewriter.op.Neg(op.inputs[0]))


def on_relu(action, **members):
    return type("Mine", (ReluToNeg,), {"apply": lambda self, op, rewriter: action(op, rewriter), **members})()


def run(pattern, outputs=("r",)):
    runner = bd.Runner(bd.load(parse(RELU)), outputs=outputs, patterns=bd.Patterns(enable=[pattern]))
    return runner.run({"x": [2, 4]})[outputs[0]].tolist()


def test_a_replacement_keeps_the_name_and_the_priority():
    assert run(ReluToNeg()) == [-2, -4]
    model = bd.load(parse(RELU))
    model.prefer_inplace("r", {"ReluInplace": -1})
    plan = bd.Runner(model, patterns=bd.Patterns("none", enable=[ReluToNeg(), "InPlace"])).plan({"x": [2, 4]})
    assert (plan.variant("r"), plan.applied) == ("Neg", {"ReluToNeg": 1})
    assert "Neg 'act'" in plan.explain("r")
    assert "NegInplace on 'x' (priority -1): forbidden" in plan.explain("r")


def test_the_rewriter_takes_onnx_ops_and_constants():
    def action(op, rewriter):
        total = rewriter.op.ReduceSum(rewriter.op.Cast(op.inputs[0], to=np.float32), axes=[0])
        rewriter.replace(op, rewriter.op.Mul(total, rewriter.constant([1.0, 2.0])))

    assert run(on_relu(action)) == [6, 12]


def test_a_pattern_that_touches_a_requested_output_is_not_applied():
    pattern = on_relu(ReluToNeg().apply, touches=lambda self, op: op.inputs)
    assert run(pattern) == [-2, -4]
    assert run(pattern, outputs=("r", "x")) == [2, 4]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda op, r: r.replace(op, r.op.Relu(op.inputs[0])), "loops"),
        (lambda op, r: r.replace(op, r.op.Relu(r.op.Relu(op.inputs[0]))), "loops"),
        (lambda op, r: r.replace(op, r.op.Neg(op.outputs[0])), "loops"),
        (lambda op, r: r.prefer_inplace(op, {"ReluInplace": op.inplace_priorities.get("ReluInplace", 1) + 1}), "loops"),
        (lambda op, r: 1 / 0, "ZeroDivisionError"),
        (lambda op, r: r.replace(op, r.op.ReduceSum(op.inputs[0])), r"from float32\[2\] to float32\[1\]"),
        (lambda op, r: r.replace(op, r.op.IsNaN(op.inputs[0])), r"to bool\[2\]"),
        (lambda op, r: r.replace(op, op.outputs[0].consumers[0].outputs[0]), "cycle"),
        (lambda op, r: r.prefer_inplace(op, {"AddLhsInplace": 1}), "no in-place variant"),
        (lambda op, r: setattr(op, "type", "Neg"), "AttributeError"),
    ],
)
def test_a_faulty_pattern_is_named_with_its_op(action, message):
    with pytest.raises(bd.Error, match=message) as caught:
        run(on_relu(action), outputs=("y",))
    assert "Mine" in str(caught.value)
    assert "'act'" in str(caught.value)


def test_unknown_names_suggest_near_ones():
    with pytest.raises(bd.InputError, match="'TiedGather'"):
        bd.Patterns(disable=["TiedGater"])
    with pytest.raises(bd.InputError, match="'minimal'"):
        bd.Patterns("Minimal")


def test_an_entry_point_joins_its_level(tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(f"[benday.patterns]\nmine = {__name__}:ReluToNeg\n")
    monkeypatch.syspath_prepend(tmp_path)
    choices = [
        None,
        bd.Patterns("minimal"),
        bd.Patterns("none", enable=["ReluToNeg"]),
        bd.Patterns(disable=["ReluToNeg"]),
    ]
    runners = [bd.Runner(bd.load(parse(RELU)), outputs=["r"], patterns=each) for each in choices]
    assert [runner.run({"x": [2, 4]})["r"][0] for runner in runners] == [-2, 2, -2, 2]


def seen_ops(trainer_options, model, batch, loss):
    """Every op that a pattern is offered, with what the searches say about it at that time."""
    seen = []

    class Spy(bd.Pattern):
        def matches(self, op):
            seen.append((op.type, op.phase, op.context, trainer_options["probe"](op)))
            return False

    options = {key: value for key, value in trainer_options.items() if key != "probe"}
    bd.Trainer(model, loss, patterns=bd.Patterns("none", enable=[Spy()]), **options).plan(batch)
    return seen


def test_patterns_run_before_and_after_autodiff_and_see_contexts():
    seen = seen_ops({"probe": lambda op: None, "micro_batches": 2}, perceptron(), labelled(), bd.CrossEntropy("logits"))
    kinds = {each[:3] for each in seen}
    assert {("Tanh", "forward", "micro_batch"), ("Accumulate", "backward", "micro_batch")} <= kinds
    assert {each[1:] for each in kinds if each[0] == "AdamUpdater"} == {("update", "update")}


def test_searches_look_through_views_and_the_optimizers_parts():
    def probe(op):
        if op.type == "MatMul":
            weight = bd.weight_of(op.inputs[1])
            assert bd.weight_of(op.inputs[0]) is None
            assert bd.find_consumers(weight, "MatMul") == [op]
            assert not bd.find_consumers(weight, "MatMul", context="update")
            return weight.name, [each.name for each in bd.find_consumers(weight, "AdamVarUpdate", context="update")]
        if op.type == "AdamVarUpdate":
            return [each.type for each in bd.find_producers(op.outputs[0], ["AdamUpdater", "Accumulate", "Einsum"])]
        return None

    found = [each[3] for each in seen_ops({"probe": probe}, perceptron(), labelled(), bd.CrossEntropy("logits"))]
    assert ("second.weight", []) in found  # before autodiff
    assert ("second.weight", ["update of second.weight"]) in found
    assert found.count(["AdamUpdater", "Accumulate", "Einsum"]) == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "a b c d y"),
        ({"order": "depth"}, "a b d y c"),
        ({"direction": "backward"}, "a x"),
        ({"direction": "both"}, "a b c x d y"),
        ({"follow": lambda op, here, there: op.type != "Exp"}, "a c y"),
        ({"visit": lambda tensor: tensor.name != "b"}, "a b c y"),
    ],
)
def test_traverse(options, expected):
    def probe(op):
        if op.type == "Neg":
            return " ".join(each.name for each in bd.traverse(op.outputs, **options) if len(each.name) == 1)
        return None

    text = "(float[1] x) => (float[1] y) { a = Neg(x) b = Exp(a) c = Sin(a) d = Cos(b) y = Add(d, c) }"
    assert seen_ops({"probe": probe}, bd.load(parse(text)), {"x": normal(1)}, "y")[0][3] == expected
