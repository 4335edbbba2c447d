"""Edges at which ONNX tools have gone wrong. Each case has its values worked out by hand."""

import numpy as np
import pytest

import benday as bd
from support.batching import check_together
from support.helpers import parse

INF = np.inf
#: Name to (nodes, opset, inputs, y, the gradients of y's elements weighted 1, 2, 3, ...).
CASES = {
    "both operands broadcast": (
        "y = Sub(a, b)",
        21,
        {"a": [[1], [5]], "b": [[2, 3]]},
        [[-1, -2], [3, 2]],
        {"a": [[3], [7]], "b": [[-4, -6]]},
    ),
    "an index repeats, once from the end": (
        "i = Constant <value_ints = [2, -1, 0]> () y = Gather(a, i)",
        21,
        {"a": [4, 5, 6]},
        [6, 6, 4],
        {"a": [3, 0, 3]},
    ),
    "a slice runs backwards past the start": (
        "s = Constant <value_ints = [9]> () e = Constant <value_ints = [-9223372036854775808]> () "
        't = Constant <value_ints = [-3]> () y = Slice(a, s, e, "", t)',
        21,
        {"a": [1, 2, 3, 4]},
        [4, 1],
        {"a": [2, 0, 0, 1]},
    ),
    "powers of zero and of negatives": (
        "y = Pow(a, b)",
        21,
        {"a": [0, 0, -3], "b": [0, 3, 3]},
        [1, 0, -27],
        {"a": [0, 0, 81]},
    ),
    "tied minima share": ("y = ReduceMin(a)", 21, {"a": [1, 1, 4, 1, 1]}, [1], {"a": [0.25, 0.25, 0, 0.25, 0.25]}),
    "a convolution with groups, stride and dilation": (
        "y = Conv <group = 2, strides = [3], dilations = [2]> (a, b)",
        21,
        {"a": [[[1, 2, 3, 4], [5, 6, 7, 8]]], "b": [[[1, 10]], [[2, 20]]]},
        [[[31], [150]]],
        {"a": [[[1, 0, 10, 0], [4, 0, 40, 0]]], "b": [[[1, 3]], [[10, 14]]]},
    ),
    "same padding counts the dilation": (
        'y = Conv <auto_pad = "SAME_UPPER", dilations = [3]> (a, b)',
        21,
        {"a": [[[1, 2, 3]]], "b": [[[1, 10]]]},
        [[[30, 1, 2]]],
        {},
    ),
    "an overhang is not padding": (
        "y = AveragePool <kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = 1> (a)",
        21,
        {"a": [[[2, 4, 8]]]},
        [[[3, 8]]],
        {"a": [[[0.5, 0.5, 2]]]},
    ),
    "an old softmax flattens": (
        "y = LogSoftmax <axis = 0> (a)",
        12,
        {"a": [[1, 1], [1, 1]]},
        np.log([[0.25] * 2] * 2),
        {},
    ),
    "a resize uses its scale, not the ratio of sizes": (
        's = Constant <value_floats = [1.25]> () y = Resize <mode = "linear"> (a, "", s)',
        21,
        {"a": [0, 10]},
        [0, 7],
        {"a": [1.6, 1.4]},
    ),
    "a large mean under a norm": (
        "y = LayerNormalization(a, b)",
        21,
        {"a": [[65000, 65002]], "b": [1, 3]},
        [[-1, 3]],
        {},
    ),
    "a row that is all masked": (
        "m = Add(a, b) p = Softmax(m) n = IsNaN(p) z = Constant <value_float = 0.0> () y = Where(n, z, p)",
        21,
        {"a": [[1, 2], [3, 3]], "b": [[-INF, -INF], [0, 0]]},
        [[0, 0], [0.5, 0.5]],
        {"a": [[0, 0], [-0.25, 0.25]]},
    ),
    "elements that no window chooses": (
        "y = MaxPool <kernel_shape = [2], strides = [3]> (a)",
        21,
        {"a": [[[5, 1, 9, 2, 3]]]},
        [[[5, 3]]],
        {"a": [[[1, 0, 0, 0, 2]]]},
    ),
    "an operand is read transposed too": (
        "h = Relu(a) t = Transpose(h) y = Sub(h, t)",
        21,
        {"a": [[1, 2], [7, 4]]},
        [[0, -5], [5, 0]],
        {"a": [[0, -1], [1, 0]]},
    ),
    "a joined operand is read again": (
        "h = Neg(a) c = Concat <axis = 0> (b, h) r = Relu(c) y = Add(r, h)",
        21,
        {"a": [2], "b": [3]},
        [1, -2],
        {"a": [-3], "b": [1]},
    ),
    "a norm's look-alike that drops its axis": (
        "q = Mul(a, a) m = ReduceMean <axes = [1], keepdims = 0> (q) e = Constant <value_float = 1e-9> () "
        "s = Add(m, e) r = Sqrt(s) y = Div(a, r)",
        17,
        {"a": [[1, 7], [10, 10]]},
        [[0.2, 0.7], [2, 1]],
        {},
    ),
    "padding with zeros before a maximum": (
        "p = Pad <pads = [0, 0, 2, 0, 0, 0]> (a) y = MaxPool <kernel_shape = [3]> (p)",
        10,
        {"a": [[[-1, -2, -3]]]},
        [[[0, 0, -1]]],
        {"a": [[[3, 0, 0]]]},
    ),
    "each row's loss has its own weight": (
        't = Constant <value_ints = [1, 1]> () y = SoftmaxCrossEntropyLoss <reduction = "none"> (a, t)',
        21,
        {"a": [[0, 0], [5, 5]]},
        np.log([2, 2]),
        {"a": [[0.5, -0.5], [1, -1]]},
    ),
    "bounds as attributes": ("y = Clip <max = 2.0> (a)", 6, {"a": [-5, 2, 3]}, [-5, 2, 2], {"a": [1, 2, 0]}),
    "a reduction over one element still applies": (
        "y = ReduceSumSquare <axes = [0]> (a)",
        13,
        {"a": [[-3, 2]]},
        [[9, 4]],
        {"a": [[-6, 8]]},
    ),
    "the norm of zeros": ("y = ReduceL2(a)", 21, {"a": [0, 0]}, [0], {"a": [0, 0]}),
    "large inputs to activations": (
        "s = Softplus(a) e = Elu(a) m = Mish(a) y = Sum(s, e, m)",
        21,
        {"a": [200, -200]},
        [600, -1],
        {"a": [3, 0]},
    ),
    "a log-sum-exp of large and masked values": (
        "y = ReduceLogSumExp(a)",
        21,
        {"a": [900, -INF, 900]},
        [900 + np.log(2)],
        {"a": [0.5, 0, 0.5]},
    ),
    "a running product through a zero": (
        "x = Constant <value_int = 0> () y = CumProd(a, x)",
        26,
        {"a": [2, 0, 5]},
        [2, 0, 0],
        {"a": [1, 34, 0]},
    ),
    "a scattered product with a zero": (
        'i = Constant <value_ints = [0, 0]> () y = ScatterElements <reduction = "mul"> (a, i, b)',
        21,
        {"a": [3], "b": [0, 5]},
        [0],
        {"a": [0], "b": [15, 0]},
    ),
    "a split spelled as a sequence": (
        "n = Constant <value_int = 2> () s = SplitToSequence(a, n) y = SequenceAt(s, n)",
        21,
        {"a": [1, 2, 3, 4, 5]},
        [5],
        {"a": [0, 0, 0, 0, 1]},
    ),
    "a small variance around a large mean": (
        "y = MeanVarianceNormalization <axes = [0]> (a)",
        21,
        {"a": [4096, 4096.5]},
        [-1, 1],
        {},
    ),
    "a range that ends on a rounded multiple": (
        "s = Constant <value = double {0}> () e = Constant <value = double {0.9}> () "
        "d = Constant <value = double {0.3}> () "
        "r = Range(s, e, d) c = Cast <to = 1> (r) y = Mul(c, a)",
        21,
        {"a": 10},
        [0, 3, 6],
        {},
    ),
    "a singular determinant": ("y = Det(a)", 21, {"a": [[0, 2], [0, 3]]}, 0, {"a": [[3, 0], [-2, 0]]}),
    "broadcasting along an axis, before opset 7": (
        "y = Mul <broadcast = 1, axis = 0> (a, b)",
        6,
        {"a": [[1, 2], [3, 4]], "b": [10, 1]},
        [[10, 20], [3, 4]],
        {"b": [5, 25]},
    ),
    "a shape as an attribute, before opset 5": ("y = Reshape <shape = [0, -1]> (a)", 4, {"a": [1, 2]}, [[1], [2]], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("level", ["none", "all"])
def test_known_faults(level):
    check_together(lambda case: check_known_fault(*case, level), CASES)


def check_known_fault(nodes, opset, batch, expected, gradients, level):
    inputs, expected = ", ".join(f"float[] {each}" for each in batch), np.asarray(expected)
    weights = np.arange(1, expected.size + 1, dtype=np.float32).reshape(expected.shape)
    text = f"({inputs}) => (float[] y, float total) {{ {nodes} weighted = Mul(y, dy) total = ReduceSum(weighted) }}"
    model, patterns = bd.load(parse(text, opset, dy=weights)), bd.Patterns(level)
    y = bd.Runner(model, patterns=patterns).run(batch)["y"]
    assert y.shape == expected.shape
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)
    found = bd.Trainer(model, "total", patterns=patterns).gradients(batch, wrt=list(gradients))
    for key, gradient in gradients.items():
        np.testing.assert_allclose(found[key], gradient, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("nodes", ["y = Mean(x, x)", "y = AveragePool <kernel_shape = [3], pads = [1, 1]> (x)"])
def test_float16_averages_do_not_overflow(nodes):
    runner = bd.Runner(bd.load(parse(f"(float16[1,1,4] x) => (float16[] y) {{ {nodes} }}")))
    assert (runner.run({"x": np.full((1, 1, 4), 40000)})["y"] == 40000).all()
