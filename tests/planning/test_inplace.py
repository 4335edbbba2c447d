"""In-placing by priority. Each test checks the values, the labels, and that the labels are true."""

import numpy as np
import pytest
import residual_add_in_place
from residual_add_in_place import ResidualAddInPlace
from small_bert import small_bert

import benday as bd
from support.helpers import assert_same, command, normal, parse

IN_PLACE = bd.Patterns("none", enable=["InPlace"])
RANGES = {f"n{number}": [number] for number in range(11)}


def planned(nodes, shape=(4, 4), outputs=(), patterns=IN_PLACE, priorities=None, **initializers):
    """The plan of a graph from x to y, once its values are seen to be those of the plain plan, twice over."""
    text = f"(float{list(shape)} x) => (float[] y) {{ two = Constant <value = float {{2}}> ()\n{nodes} }}"
    model = bd.load(parse(text, **RANGES, both=[0, 1], **initializers))
    batch = {"x": normal(*shape)}
    expected = bd.Runner(model, outputs=["y", *outputs], patterns=bd.Patterns("none")).run(batch)
    for name, each in (priorities or {}).items():
        model.prefer_inplace(name, each)
    runner = bd.Runner(model, outputs=["y", *outputs], patterns=patterns)
    for _ in range(2):
        assert_same(runner.run(batch), expected, rtol=1e-5, atol=1e-6)
    return runner.plan(batch)


def variants(plan, names):
    return " ".join(plan.variant(name) for name in names.split())


def nested_concats(priority, relu, last):
    b = bd.Builder()
    inputs = [b.input(f"in{number}", np.float32, [3]) for number in range(5)]
    first, second = b.op.Concat(*inputs[:3], axis=0, name="x1"), b.op.Concat(*inputs[2:4], axis=0, name="x2")
    joined = b.op.Relu(b.op.Concat(first, second, axis=0, name="x3"), name="o1")
    whole = b.op.Concat(joined, b.op.Relu(inputs[4], name="c3"), axis=0, name="o2")
    model = b.build(b.op.ReduceSum(whole, name="out"))
    for name, each in {"x3": priority, "o2": last, "o1": relu, "c3": priority}.items():
        model.prefer_inplace(name, {"ReluInplace" if name in ("o1", "c3") else "ConcatInplace": each})
    return model


@pytest.mark.parametrize("patterns", [IN_PLACE, bd.Patterns()], ids=["alone", "with fusion"])
@pytest.mark.parametrize(("relu", "last"), [(9.5, 9), (1e3, 1e2), (11, 1e8)])
@pytest.mark.parametrize("priority", [1e7, 1e-5, 0, -1])
def test_nested_concats_and_relus(priority, relu, last, patterns):
    model, batch = nested_concats(priority, relu, last), {f"in{number}": normal(3, seed=number) for number in range(5)}
    expected = sum(np.maximum(batch[f"in{number}"], 0).sum() for number in (0, 1, 2, 2, 3, 4))
    runner = bd.Runner(model, patterns=patterns)
    trainer = bd.Trainer(model, bd.L1("out", None, scale=0.1), bd.SGD(lr=0.01), outputs=["out"], patterns=patterns)
    assert runner.run(batch)["out"] == trainer.step(batch)["out"] == pytest.approx(expected)
    for plan in (runner.plan(batch), trainer.plan(batch)):
        assert variants(plan, "x1 x2 o2 o1") == "ConcatInplace ConcatInplace ConcatInplace ReluInplace"
        assert variants(plan, "x3 c3") == ("ConcatInplace ReluInplace" if priority > 0 else "Concat Relu")
        assert plan.shares_storage("o1", "x3")
        assert plan.shares_storage("c3", "in4") == (priority > 0)
        assert plan.copied_bytes == (12 if priority > 0 else 12 + 60)
    assert ("forbidden" in plan.explain("x3")) == (priority <= 0)


CHAIN = "a = Relu(x) b = Relu(a) c = Exp(b) d = Exp(c) y = Relu(d)"


def test_a_chain_lives_in_one_buffer_unless_the_pass_is_off():
    plan = planned(CHAIN)
    assert variants(plan, "a b c d y") == "ReluInplace ReluInplace ExpInplace ExpInplace ReluInplace"
    assert plan.arena_bytes == 64
    off = planned(CHAIN, patterns=bd.Patterns("none"), priorities={"b": {"ReluInplace": 1e8}})
    assert (off.variant("b"), off.shares_storage("x", "b")) == ("Relu", False)
    assert "InPlace is off" in off.explain("b")


def test_a_fused_chain_takes_its_highest_priority_and_a_veto_closes_it():
    fused = planned(CHAIN, patterns=bd.Patterns())
    assert fused.shares_storage("x", "y")
    assert "fused away" in fused.explain("c")
    assert not planned(CHAIN, patterns=bd.Patterns(), priorities={"c": {"ExpInplace": 0}}).shares_storage("x", "y")
    rivals = "a = Neg(x) b = Tanh(a) c = Abs(x) d = Sin(c) y = MatMul(b, d)"
    for preferred, winner in (
        ({"a": {"NegInplace": 50}}, "b"),
        ({"a": {"NegInplace": 50}, "d": {"SinInplace": 60}}, "d"),
    ):
        plan = planned(rivals, patterns=bd.Patterns(), priorities=preferred)
        assert [name for name in "bd" if plan.shares_storage("x", name)] == [winner]


def test_requested_outputs_are_never_overwritten():
    plan = planned(CHAIN, outputs=["x", "b"])
    assert variants(plan, "a b c d") == "Relu ReluInplace Exp ExpInplace"
    assert "refused: 'b' is a requested output" in plan.explain("c")
    through_a_view = planned("a = Neg(x) t = Transpose(a) y = Mul(t, two)", outputs=["a"])
    assert variants(through_a_view, "t y") == "TransposeInplace Mul"
    from_the_other_side = planned("a = Neg(x) t = Transpose(a) y = Mul(a, two)", outputs=["t"])
    assert from_the_other_side.variant("y") == "Mul"


def test_a_requested_output_is_safe_inside_a_concat():
    nodes = "s = Mul(x, two) t = Transpose(s) i = Identity(s) c = Concat <axis = 0> (t, i) y = Mul(c, two)"
    plan = planned(nodes, outputs=["s"], priorities={"c": {"ConcatInplace": 100}, "y": {"MulLhsInplace": 200}})
    assert variants(plan, "s t i c y") == "MulLhsInplace TransposeInplace IdentityInplace Concat MulLhsInplace"
    plan = planned(nodes, outputs=["s"], priorities={"c": {"ConcatInplace": 300}, "y": {"MulLhsInplace": 200}})
    assert variants(plan, "c y") == "ConcatInplace Mul"


def test_other_readers_are_ordered_first():
    plan = planned("r = Relu(x) s = Sin(x) c = Cos(x) y = Sum(r, s, c)", priorities={"r": {"ReluInplace": 1e8}})
    assert variants(plan, "r s c") == "ReluInplace Sin Cos"


def test_the_higher_of_two_rivals_wins_and_a_cycle_is_refused():
    priorities = {"e": {"ExpInplace": 1e8}, "r": {"ReluInplace": 1e-8}}
    plan = planned("e = Exp(x) r = Relu(x) y = MatMul(e, r)", priorities=priorities)
    assert variants(plan, "e r") == "ExpInplace Relu"
    assert "Exp 'e' already overwrites it" in plan.explain("r")
    plan = planned("e = Exp(x) y = MatMul(e, x)", priorities={"e": {"ExpInplace": 1e8}})
    assert "MatMul 'y' still needs it afterwards" in plan.explain("e")


def test_a_repeated_operand_has_one_home():
    # PopART labels all of this in place and then copies. Here the two repeats are copied, and the Relu is in place.
    plan = planned("s = Sigmoid(x) c = Concat <axis = 1> (s, s, s) r = Relu(c) y = Sigmoid(r)")
    assert variants(plan, "c r y") == "ConcatInplace ReluInplace SigmoidInplace"
    assert plan.copied_bytes == 2 * 64


@pytest.mark.parametrize(
    "slices",
    ["a = Slice(x, n0, n2, n1) b = Slice(x, n2, n4, n1)", "a = Slice(x, n0, n4, n1, n2) b = Slice(x, n1, n4, n1, n2)"],
    ids=["halves", "interleaved"],
)
def test_disjoint_slices_are_both_overwritten(slices):
    plan = planned(f"{slices} c = Mul(a, two) d = Neg(b) t = Transpose(c) y = MatMul(t, d)", shape=(40, 4))
    assert variants(plan, "a b c d") == "SliceInplace SliceInplace MulLhsInplace NegInplace"
    assert not plan.shares_storage("c", "d")


@pytest.mark.parametrize(("relu", "exp", "expected"), [(20, 30, "Relu ExpInplace"), (30, 20, "ReluInplace Exp")])
def test_of_overlapping_slices_only_one_is_overwritten(relu, exp, expected):
    # A view is free here, so it is never the slice that copies, as it can be in PopART.
    nodes = "a = Slice(x, n0, n3, n0) b = Slice(x, n1, n4, n0) r = Relu(a) e = Exp(b) y = MatMul(r, e)"
    plan = planned(nodes, shape=(4, 3), priorities={"r": {"ReluInplace": relu}, "e": {"ExpInplace": exp}})
    assert variants(plan, "a b r e") == f"SliceInplace SliceInplace {expected}"


@pytest.mark.parametrize(("direction", "winners"), [(1, "e"), (-1, "abc")])
def test_overlap_is_exact_in_two_dimensions(direction, winners):
    boxes = {"a": (0, 0, 3, 3), "b": (3, 1, 6, 5), "c": (6, 0, 9, 5), "d": (7, 1, 10, 4), "e": (0, 1, 10, 4)}
    nodes = " ".join(f"s{n} = Slice(x, from{n}, to{n}, both) {n} = Mul(s{n}, two) r{n} = ReduceSum({n})" for n in boxes)
    corners = {f"from{n}": box[:2] for n, box in boxes.items()} | {f"to{n}": box[2:] for n, box in boxes.items()}
    priorities = {name: {"MulLhsInplace": 100 + direction * rank} for rank, name in enumerate(boxes)}
    plan = planned(f"{nodes} y = Sum(ra, rb, rc, rd, re)", shape=(10, 10), priorities=priorities, **corners)
    assert "".join(name for name in boxes if plan.variant(name) == "MulLhsInplace") == winners


@pytest.mark.parametrize(
    ("node", "expected"),
    [("Add(x, s)", "AddLhsInplace"), ("Add(s, x)", "AddRhsInplace"), ("Pow(e, x)", "PowRhsInplace")],
)
def test_the_side_that_is_not_broadcast_is_overwritten(node, expected):
    # PopART has no PowRhsInplace; here every elementwise op has both sides.
    assert planned(f"s = ReduceSum(x, n0) e = Exp(s) y = {node}").variant("y") == expected


def test_ties_go_left_and_a_priority_moves_them_right():
    nodes = "a = MatMul(x, x) b = Sin(x) y = Add(a, b)"
    assert planned(nodes).variant("y") == "AddLhsInplace"
    assert planned(nodes, priorities={"y": {"AddRhsInplace": 20}}).variant("y") == "AddRhsInplace"


@pytest.mark.parametrize(
    ("operand", "reason"), [("v = Transpose(w)", "it is a weight"), ("v = Cast <to = 1> (k)", "it is a constant")]
)
def test_weights_and_constants_are_never_overwritten(operand, reason):
    extra = {"w": normal(4, 4), "k": np.arange(16).reshape(4, 4)}
    plan = planned(f"{operand} s = Sin(x) y = Add(s, v)", priorities={"y": {"AddRhsInplace": 1e8}}, **extra)
    assert plan.variant("y") == "AddLhsInplace"
    assert "refused" in plan.explain("y")
    alone = planned(f"{operand} y = Add(x, v)", priorities={"y": {"AddLhsInplace": 0, "AddRhsInplace": 1}}, **extra)
    assert reason in alone.explain("y")


def test_a_copy_of_a_weight_can_be_overwritten_in_training():
    nodes = "t = Transpose(w) r = Reshape(t, s) y = Add(x, r)"
    model = bd.load(parse(f"(float[12] x) => (float[12] y) {{ {nodes} }}", w=normal(3, 4), s=[12]))
    model.prefer_inplace("y", {"AddRhsInplace": 1e7})
    plan = bd.Trainer(model, bd.L1("y", None), patterns=IN_PLACE).plan({"x": normal(12)})
    assert variants(plan, "t r y") == "TransposeInplace Reshape AddRhsInplace"


def test_a_shifted_window_of_a_concat_is_not_overwritten_while_it_is_read():
    nodes = "c = Concat <axis = 0> (x, x) w = Slice(c, n1, n5) y = Add(x, w)"
    plan = planned(nodes, shape=(4,), priorities={"c": {"ConcatInplace": 100}})
    assert variants(plan, "c y") == "ConcatInplace Add"


def test_a_forbidden_view_is_a_copy():
    plan = planned("a = Identity(x) b = Identity(a) y = MatMul(b, b)", priorities={"b": {"IdentityInplace": -1}})
    assert (variants(plan, "a b"), plan.copied_bytes) == ("IdentityInplace Identity", 64)


def test_a_concat_copies_nothing_even_if_the_backward_pass_reads_its_operands():
    nodes = "p = MatMul(x, w) a = Relu(p) q = MatMul(x, v) b = Tanh(q) c = Concat <axis = 1> (a, b) y = MatMul(c, u)"
    model = bd.load(
        parse(f"(float[64,8] x) => (float[64,2] y) {{ {nodes} }}", w=normal(8, 8), v=normal(8, 24), u=normal(32, 2))
    )
    plan = bd.Trainer(model, bd.MSE("y", None)).plan({"x": normal(64, 8)})
    assert (plan.variant("c"), plan.copied_bytes) == ("ConcatInplace", 0)


def test_a_default_placement_is_refused_if_it_raises_the_peak():
    nodes = """a = Relu(x) wide = MatMul(x, w) back = MatMul(wide, v) b = MatMul(back, w) k = MatMul(a, back)
        c = Concat <axis = 1> (a, b) s = ReduceSum(c) y = Add(k, s)"""
    weights = {"w": normal(16, 256), "v": normal(256, 16)}
    default = planned(nodes, shape=(16, 16), **weights)
    preferred = planned(nodes, shape=(16, 16), priorities={"c": {"ConcatInplace": 10}}, **weights)
    assert "raise the peak" in default.explain("c")
    assert (default.copied_bytes, preferred.copied_bytes) == (16 * 16 * 4, 0)
    assert default.lower_bound_bytes < preferred.lower_bound_bytes


def test_priorities_survive_saving_and_wrong_ones_are_refused(tmp_path):
    nested_concats(-1, 9.5, 9).save(tmp_path / "m.onnx")
    model = bd.load(tmp_path / "m.onnx")
    assert bd.Runner(model).plan({f"in{number}": np.zeros(3) for number in range(5)}).variant("x3") == "Concat"
    for tensor, priorities, message in [
        ("o1", {"AddLhsInplace": 1}, "no in-place variant 'AddLhsInplace'.*'ReluInplace'"),
        ("out", {"ReduceSumInplace": 1}, "no in-place variant"),
        ("o1", {"ReluInplace": float("nan")}, "finite"),
        ("in0", {}, "No node"),
    ]:
        with pytest.raises(bd.InputError, match=message):
            model.prefer_inplace(tensor, priorities)


@pytest.mark.slow
def test_the_residual_plugin_on_a_bert_with_dropout(tmp_path):
    ids = np.random.default_rng(0).integers(0, 100, (2, 9))
    batch, losses = {"input_ids": ids, "labels": ids}, []
    for patterns in (bd.Patterns("none"), bd.Patterns(enable=[ResidualAddInPlace()], disable=["Fuse"])):
        trainer = bd.Trainer(small_bert(), bd.CrossEntropy("logits"), patterns=patterns)
        losses.append([trainer.step(batch)["loss"] for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-5)
    plan = trainer.plan(batch)
    assert plan.applied["ResidualAddInPlace"] == 4
    assert plan.shares_storage("layer1.feed.residual", "layer1.feed.dropped")

    small_bert().save(tmp_path / "bert.onnx")
    options = ["--plugin", residual_add_in_place.__file__, "--disable", "Fuse", "--explain", "layer0.feed.residual"]
    text = command("plan", "bert.onnx", "--shape", "input_ids=8x128", *options, cwd=tmp_path).stdout
    assert "AddLhsInplace on 'layer0.feed.dropped' (priority 1000): granted" in text


@pytest.mark.parametrize(("priority", "expected"), [(1e5, "PadInplace PadInplace"), (-1, "Pad Pad")])
def test_a_producer_writes_into_the_middle_of_a_pad(priority, expected):
    # The padding is real memory here, not a shared constant, so the padded tensor may be overwritten.
    nodes = "a = Mul(x, two) p = Pad(a, ring) q = Pad(x, ring) s = Mul(q, two) y = Add(p, s)"
    priorities = {name: {"PadInplace": priority} for name in "pq"} | {"a": {"MulLhsInplace": 0}}
    plan = planned(nodes, priorities=priorities, ring=[1, 1, 1, 1])
    assert variants(plan, "p q s") == f"{expected} MulLhsInplace"
    assert plan.copied_bytes == (0 if priority > 0 else 128)


def test_a_branch_overwrites_neither_what_it_borrows_nor_its_outputs():
    # Its outputs are made where the caller wants them, so, unlike in PopART, nothing is copied on the way out.
    arm = "{0} () => ({0}1, {0}4) {{ {0}1 = Neg(x) {0}2 = Sin({0}1) {0}3 = Cos({0}2) {0}4 = Abs({0}3) }}"
    nodes = "s = ReduceSum(x) c = Greater(s, two) "
    nodes += f"u, v = If <then_branch = {arm.format('t')}, else_branch = {arm.format('e')}> (c) y = Sum(u, v, x)"
    plan = planned(nodes)
    assert (variants(plan, "t1 t2 t3 t4"), plan.copied_bytes) == ("Neg Sin CosInplace Abs", 0)
