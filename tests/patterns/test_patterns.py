"""The built-in rules: each on against off, and look-alikes that must not match."""

import numpy as np
import pytest

import benday as bd
from support.helpers import assert_same, normal, parse

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "zero": 0, "minus": -1, "root": 2**0.5, "inverse": 2**-0.5}
NUMBERS |= {"rough": 1.41, "cubic": 0.044715, "scale": (2 / np.pi) ** 0.5, "eps": 1e-5}
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()}
CONSTANTS |= {f"n{number}": [number] for number in range(-1, 9)} | {"flat": [-1], "square": [8, 8], "deep": [3, 8, 8]}
CONSTANTS |= {"left": [0, 1, 0, 11], "right": [0, 11, 0, 1], "none": [0, 0, 0, 0]}


def compare(nodes, outputs=(), loss=None, labels=None, patterns=None):
    """The plans with and without patterns, once their values and gradients are seen to agree."""
    weights = {"w": normal(8), "v": normal(8, seed=1), "m": normal(8, 8), "k": normal(8, 8, seed=2)}
    model = bd.load(parse(f"(float[8,8] x) => (float[] y) {{ {nodes} }}", 17, **CONSTANTS, **weights))
    batch, found, plans = {"x": normal(8, 8, seed=3), "labels": labels}, [], []
    for chosen in (patterns or bd.Patterns(), bd.Patterns("none", enable=["Fuse", "InPlace"])):
        score = loss or (lambda b: b.op.ReduceSum(b.op.Sin(b["y"]), keepdims=0))
        trainer = bd.Trainer(model, score, bd.SGD(lr=1), outputs=["grad:x", *outputs], patterns=chosen)
        plans.append(trainer.plan(batch))
        found.append(trainer.step(batch) | dict(trainer.parameters))
    assert_same(*found, rtol=1e-4, atol=2e-5)
    return plans


ERF = "d = Div(x, root) e = Erf(d) a = Add(e, one)"
TANH = "p = Pow(x, three) c = Mul(p, cubic) i = Add(x, c) s = Mul(i, scale) t = Tanh(s) a = Add(t, one)"
CENTER = "u = ReduceMean <axes = [-1]> (x) c = Sub(x, u)"


def spread(of="c", axes="-1", keep=1, power="two"):
    return f"p = Pow({of}, {power}) q = ReduceMean <axes = [{axes}], keepdims = {keep}> (p) e = Add(q, eps) r = Sqrt(e)"


SPELLINGS = [
    ("RecognizeGelu", "Gelu", f"{ERF} g = Mul(x, a) y = Mul(g, half)"),
    ("RecognizeGelu", "Gelu", f"{ERF} h = Mul(half, x) y = Mul(h, a)"),
    ("RecognizeGelu", "Gelu", "d = Mul(x, inverse) e = Erf(d) a = Add(one, e) h = Mul(a, half) y = Mul(x, h)"),
    ("RecognizeGelu", "Gelu", f"{TANH} h = Mul(x, half) y = Mul(h, a)"),
    ("RecognizeSilu", "Silu", "s = Sigmoid(x) y = Mul(s, x)"),
    ("RecognizeLayerNorm", "LayerNormalization", f"{CENTER} {spread()} n = Div(c, r) s = Mul(n, w) y = Add(s, v)"),
    ("RecognizeLayerNorm", "LayerNormalization", f"{CENTER} {spread()} y = Div(c, r)"),
    ("RecognizeRMSNorm", "RMSNormalization", f"{spread('x')} i = Reciprocal(r) n = Mul(x, i) y = Mul(w, n)"),
    (
        "RecognizeRMSNorm",
        "RMSNormalization",
        f"f = Cast <to = 1> (x) {spread('f')} i = Div(one, r) n = Mul(f, i) b = Cast <to = 1> (n) y = Mul(w, b)",
    ),
]


@pytest.mark.parametrize(("pattern", "op", "nodes"), SPELLINGS)
def test_a_spelling_is_recognized_and_keeps_less_alive(pattern, op, nodes):
    on, off = compare(nodes)
    assert on.applied[pattern] == 1
    assert on.variant("y").removesuffix("Inplace") == op

    def kept_for_the_backward_pass(plan):
        turn = [each["phase"] for each in plan.to_json()["kernels"]].index("backward")
        return sum(each["bytes"] for each in plan.to_json()["tensors"] if each["first"] < turn <= each["last"])

    assert kept_for_the_backward_pass(on) <= kept_for_the_backward_pass(off)


@pytest.mark.parametrize(
    "nodes",
    [
        "d = Div(x, rough) e = Erf(d) a = Add(e, one) g = Mul(x, a) y = Mul(g, half)",
        f"{ERF} g = Mul(x, a) y = Mul(g, two)",
        f"{ERF} g = Mul(m, a) y = Mul(g, half)",
        f"{ERF} g = Div(x, a) y = Mul(g, half)".replace("Add(e, one)", "Add(e, two)"),
        f"{ERF} g = Mul(x, a) h = Mul(g, half) y = Add(h, e)",
        f"{TANH.replace('three', 'two')} h = Mul(x, half) y = Mul(h, a)",
        "s = Sigmoid(x) y = Mul(s, m)",
        f"u = ReduceMean <axes = [-1], keepdims = 0> (x) c = Sub(x, u) {spread(keep=0)} y = Div(c, r)",
        f"{CENTER} {spread(keep=0)} y = Div(c, r)",
        f"{CENTER} {spread(of='m')} y = Div(c, r)",
        f"{spread('x')} i = Div(two, r) y = Mul(x, i)",
        f"{spread('x')} y = Div(r, x)",
    ],
)
def test_a_look_alike_is_left_alone(nodes):
    assert not [name for name in compare(nodes)[0].applied if name.startswith("Recognize")]


def test_centering_on_another_axis_is_not_a_layer_norm():
    applied = compare(f"{CENTER} {spread(axes='0')} y = Div(c, r)")[0].applied
    assert (applied["RecognizeLayerNorm"], applied["RecognizeRMSNorm"]) == (0, 1)


@pytest.mark.parametrize("requested", ["e", "grad:e", "grad:d"])
def test_a_requested_piece_is_not_swallowed(requested):
    assert not compare(f"{ERF} g = Mul(x, a) y = Mul(g, half)", outputs=[requested])[0].applied["RecognizeGelu"]


def test_merged_tensors_keep_their_own_gradients():
    nodes = "a = Tanh(x) b = Tanh(x) i = Identity(a) t = Transpose(i) u = Transpose(t) p = Mul(b, m) y = Sum(p, u, a)"
    compare(nodes, outputs=["grad:a", "grad:b", "grad:i", "grad:t", "b"])


@pytest.mark.parametrize(
    ("pattern", "count", "nodes"),
    [
        (
            "RemoveNoOps",
            5,
            "a = Identity(x) b = Mul(one, a) c = Reshape(b, square) d = Sum(c) e = Add(d, zero) y = Neg(e)",
        ),
        ("MergeViews", 1, "a = Transpose(x) y = Transpose(a)"),
        ("MergeViews", 1, "a = Slice(x, n-1, far, n0, n-1) y = Slice(a, n-1, far, n0, n-1)"),
        ("MergeViews", 0, "a = Transpose(x) b = Reshape(a, flat) y = Tanh(b)"),
        ("CommonSubexpressions", 2, "a = Relu(x) b = Relu(x) c = Relu(x) y = Concat <axis = 0> (a, b, c)"),
        ("CommonSubexpressions", 0, "a = Softmax <axis = 0> (x) b = Softmax <axis = 1> (x) y = MatMul(a, b)"),
        ("SumToAdd", 1, "y = Sum(x, m)"),
        ("NegativeOneScale", 1, "y = Mul(minus, x)"),
        ("ExpandCast", 1, "e = Expand(x, deep) y = Cast <to = 11> (e)"),
        ("FoldTransposes", 1, "t = Transpose(m) y = MatMul(x, t)"),
        ("PadSum", 1, "a = Slice(x, n6, n8, n1) b = Slice(x, n0, n2, n1) c = Slice(x, n3, n5, n1) y = Sum(a, b, c)"),
        ("PadSum", 1, "l = Pad(x, left) r = Pad(m, right) y = Add(r, l)"),
        ("RemoveNoOps", 1, "a = Pad(x, none) y = Neg(a)"),
        ("PadSum", 0, "a = Slice(x, n0, n4, n1) b = Slice(x, n3, n7, n1) y = Mul(a, b)"),
    ],
)
def test_simplifications(pattern, count, nodes):
    """The count is a least one, since the backward pass gives some rules more to do."""
    backwards = "last = Constant <value_ints = [-1]> () far = Constant <value_ints = [-99]> ()"
    only = bd.Patterns("none", enable=[pattern, "Fuse", "InPlace"])
    plans = compare(f"{backwards} {nodes.replace('n-1', 'last')}", patterns=only)
    assert plans[0].applied[pattern] >= count if count else not plans[0].applied[pattern]
    assert plans[0].copied_bytes <= plans[1].copied_bytes


def test_the_gradient_of_a_split_is_joined_without_padding():
    on, off = compare("p = MatMul(x, m) a, b = Split <axis = 1> (p) t = Tanh(a) y = Mul(t, b)")
    assert on.applied["PadSum"] == 1
    assert len(on.to_json()["kernels"]) < len(off.to_json()["kernels"])


def test_removed_identities_can_still_be_requested():
    # PopART must keep an anchored Identity. Here the name moves to the tensor that remains.
    plan = compare("a = Tanh(x) b = Identity(a) c = Identity(b) y = Identity(c)", outputs=["b", "y"])[0]
    assert (plan.variant("b").removesuffix("Inplace"), plan.copied_bytes) == ("Tanh", 0)


def test_equal_weights_are_not_merged():
    model = bd.load(
        parse("(float[2] x) => (float[2] y) { a = Mul(x, w) b = Mul(x, v) y = Sub(a, b) }", w=normal(2), v=normal(2))
    )
    gradients = bd.Trainer(model, lambda b: b.op.ReduceSum(b["y"])).gradients({"x": [1, 2]})
    assert_same(gradients, {"w": np.array([1, 2]), "v": np.array([-1, -2])})


@pytest.mark.parametrize(
    ("nodes", "options", "fuses"),
    [
        ("y = LogSoftmax(x)", {}, True),
        ("y = Softmax(x)", {"log": False}, True),
        ("s = Softmax(x) y = Log(s)", {}, True),
        ("y = LogSoftmax <axis = 0> (x)", {"axis": 0}, True),
        ("h = Mul(x, three) t = Mul(h, three) y = Softmax(t)", {"log": False}, True),
        ("y = LogSoftmax <axis = 0> (x)", {}, False),
        ("y = Softmax(x)", {}, False),
    ],
)
def test_softmax_followed_by_nll(nodes, options, fuses):
    plan = compare(nodes, loss=bd.NLL("y", **options), labels=[0, 7, -100, 3, 3, 1, 2, 5])[0]
    assert plan.applied["SoftmaxNLL"] == fuses


def test_an_op_that_only_keeps_the_shape_is_not_a_no_op():
    nodes = "a = Div(one, x) b = Sub(zero, a) s = Slice(b, last, far, n0, last) y = Transpose(s)"
    model = bd.load(parse(f"(float[8,8] x) => (float[] y) {{ {nodes} }}", **CONSTANTS, last=[-1], far=[-99]))
    assert not bd.Runner(model).plan({"x": normal(8, 8)}).applied["RemoveNoOps"]


HALVES = "a = Slice(t, n0, n4, n1) b = Slice(t, n4, n8, n1)"


@pytest.mark.parametrize(
    ("nodes", "is_rope"),
    [
        (f"{HALVES} n = Neg(b) r = Concat <axis = 1> (n, a)", True),
        (f"{HALVES} n = Neg(a) r = Concat <axis = 1> (n, b)", False),
        (f"{HALVES} n = Neg(a) r = Concat <axis = 1> (b, n)", False),
        ("a = Slice(t, n0, n4, n1) b = Slice(k, n4, n8, n1) n = Neg(b) r = Concat <axis = 1> (n, a)", False),
        ("a = Slice(t, n0, n3, n1) b = Slice(t, n3, n8, n1) n = Neg(b) r = Concat <axis = 1> (n, a)", False),
    ],
)
def test_rope(nodes, is_rope):
    on, off = compare(f"t = MatMul(x, m) {nodes} s = Mul(r, w) c = Mul(t, v) y = Add(c, s)")
    assert (on.applied["RotateHalf"], bool(on.applied["FlipFactors"])) == (is_rope, is_rope)
    assert not is_rope or len(on.to_json()["kernels"]) < len(off.to_json()["kernels"])


@pytest.mark.parametrize(("rank", "moves"), [("n2", True), ("n4", False)])
def test_an_adapters_scale_moves_to_its_narrow_side(rank, moves):
    factors = f"a = Slice(m, n0, {rank}, n1) b = Slice(k, n0, {rank}, n0)"
    on, _ = compare(f"{factors} h = MatMul(x, a) p = MatMul(h, b) s = Mul(p, three) y = Add(x, s)")
    assert on.applied["ScaleNarrowSide"] == moves
