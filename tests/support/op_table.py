"""One row per op and form. In a shape, N is tried as 3 and as 0."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

N = "n"


@dataclass
class Fed:
    """A graph input. A plain tuple stands for floats of either sign; anything else is a constant."""

    shape: tuple
    kind: str = "float"
    low: float = -2
    high: float = 2


def positive(*shape):
    return Fed(shape, low=0.3)


def integers(*shape, low=-9, high=9):
    return Fed(shape, "int64", low, high)


def truths(*shape):
    return Fed(shape, "bool", 0, 2)


@dataclass
class Case:
    op: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    opset: int = 21
    outputs: int = 1
    oracle: str = "onnxruntime"  # or "reference", where onnxruntime lacks the form


def case(op, *inputs, opset=21, outputs=1, oracle="onnxruntime", **attributes):
    return Case(
        op, tuple(Fed(each) if isinstance(each, tuple) else each for each in inputs), attributes, opset, outputs, oracle
    )


def waves(pairs):
    angles = np.outer(np.arange(6), 0.7 ** np.arange(pairs))
    return np.cos(angles).tolist(), np.sin(angles).tolist()


def graph(text):
    return onnx.parser.parse_graph(text)


SMOOTH = ["Neg", "Abs", "Sign", "Floor", "Relu", "Exp", "Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Identity", "IsNaN"]
REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"]
COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
BRANCHES = {
    "then_branch": graph("yes () => (r) { t = Mul(in1, in2) r = Tanh(t) }"),
    "else_branch": graph("no () => (s) { u = Exp(in1) s = Sub(u, in2) }"),
}
LOOP_BODY = graph(
    "body (int64 i, bool go, h) => (bool on, next, row) { on = Identity(go) row = Mul(h, in2) next = Sin(row) }"
)
SCAN_BODY = graph("body (h, x) => (next, row) { row = Mul(h, x) next = Tanh(row) }")

ARITHMETIC = [
    *(case(op, (N, 19)) for op in SMOOTH),
    *(case(op, positive(N, 19)) for op in ("Sqrt", "Log", "Reciprocal")),
    *(case(op, (N, 1, 5), (7, 1)) for op in ("Add", "Sub", "Mul", "Max", "Min")),
    *(case(op, integers(N, 5), integers(5, low=1)) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
    *(case(op, integers(N, 5)) for op in ("Neg", "Abs", "Sign")),
    *(case(op, integers(N, 5, low=0, high=3), integers(5, low=0, high=3)) for op in COMPARISONS),
    *(case(op, truths(N, 5), truths(5)) for op in ("And", "Or", "Xor")),
    case("Not", truths(N, 5)),
    case("Add", (), ()),
    case("Div", (N, 5), positive(5)),
    case("Max", (N, 5), (5,), (1,)),
    case("Sum", (N, 5), (5,), (N, 1)),
    case("Pow", positive(N, 5), (5,)),
    case("Pow", (N, 5), 3.0),
    case("Pow", positive(N, 5), -2.0),
    case("Pow", (N, 5), integers(5, low=0, high=4)),
    case("Pow", integers(N, 5), integers(5, low=0, high=4)),
    case("Where", truths(N, 1), (N, 5), (5,)),
    case("Clip", (N, 9), -0.5, 1.0),
    case("Clip", (N, 9), None, 1.0),
    case("Clip", (N, 9), min=-0.5, max=1.0, opset=10),
    case("Cast", (N, 5), to=TensorProto.INT32),
    case("Cast", (N, 5), to=TensorProto.DOUBLE),
    case("Cast", integers(N, 5, low=-1, high=2), to=TensorProto.BOOL),
    case("Cast", truths(N, 5), to=TensorProto.FLOAT),
    case("CastLike", integers(N, 5), (1,)),
    *(case(op, (N, 5, 3), [1], keepdims=0) for op in REDUCTIONS),
    *(case(op, (3, N, 17), [-1]) for op in REDUCTIONS),
    *(case(op, (2, 3, 5), axes=[0, 2], opset=11) for op in REDUCTIONS),
    case("ReduceSum", (N, 5)),
    case("ReduceSum", (N, 5), noop_with_empty_axes=1),
    case("ReduceSum", (N, 1), [1]),
    case("ReduceSum", (67, 7, 97), [0, 1]),
    case("ReduceMean", (2, 43, 1031), [1, 2]),
    case("ReduceMax", integers(N, 37), [1]),
    case("MatMul", (N, 7), (7, 5)),
    case("MatMul", (5, N), (N, 7)),
    case("MatMul", (2, 1, N, 9), (3, 9, 5)),
    case("MatMul", (7,), (N, 7, 5)),
    case("MatMul", (N, 5, 7), (7,)),
    case("MatMul", (7,), (7,)),
    case("MatMul", (53, 401), (401, 197)),
    case("MatMul", (541, 9), (9, 33)),
    case("MatMul", integers(N, 4), integers(4, 5)),
    case("Gemm", (N, 7), (5, 7), (5,), transB=1),
    case("Gemm", (7, 3), (7, 5), (3, 1), transA=1, alpha=0.5, beta=-2.0),
    case("Gemm", (3, 7), (7, 5), (1,), opset=7),
]

SHAPES = [
    case("Constant", value_floats=[1.0, 2.0]),
    case("Constant", value=numpy_helper.from_array(np.eye(3, dtype=np.int32))),
    case("ConstantOfShape", [2, 3], value=numpy_helper.from_array(np.array([7]))),
    case("ConstantOfShape", integers(2, low=1, high=4)),
    case("Range", 9, -3, -4),
    case("Range", 0.5, 3.0, 0.75),
    case("Range", 0, 20000, 1),
    case("Shape", (N, 5, 2), start=-2),
    case("Size", (N, 5)),
    case("Reshape", (N, 4, 3), [0, 2, 6]),
    case("Reshape", (3, 4, 3), [-1, 9]),
    case("Flatten", (N, 4, 3), axis=-1),
    case("Squeeze", (N, 1, 3, 1), [-1]),
    case("Squeeze", (2, 1, 3, 1), opset=11),
    case("Unsqueeze", (N, 3), [0, -1]),
    case("Unsqueeze", (N, 3), axes=[1], opset=9),
    case("Transpose", (N, 5, 2), perm=[1, 2, 0]),
    case("Transpose", (N, 5, 2)),
    case("Expand", (N, 1), [2, 1, 5]),
    case("Tile", (N, 2), [2, 3]),
    case("Concat", (N, 2), (N, 0), (N, 5), axis=-1),
    case("Concat", (N, 5), (2, 5), axis=0),
    case("Split", (N, 7), [2, 5], axis=1, outputs=2),
    case("Split", (N, 7), axis=1, num_outputs=3, outputs=3),
    case("Split", (N, 6), axis=1, outputs=2, opset=11),
    case("Slice", (N, 9), [1], [8], [1], [3]),
    case("Slice", (3, 9), [-1, -2], [-(2**63) + 1, 0], [0, 1], [-1, -3]),
    case("Slice", (3, 9), [-100], [-200], [1], [-1]),
    case("Slice", (N, 9), starts=[2], ends=[100], axes=[1], opset=9),
    case("Pad", (N, 5), [0, 2, 1, -1], 1.5),
    case("Pad", (3, 5), [1, 2], (), [-1]),
    case("Pad", (3, 5), pads=[1, 0, 0, 2], value=-1.0, opset=10),
    *(case("Pad", (N, 5), [0, 3, 0, 2], mode=mode) for mode in ("edge", "reflect", "wrap")),
    case("Gather", (7, 5), integers(N, 4, low=-7, high=7)),
    case("Gather", (N, 7, 3), integers(9, low=-7, high=7), axis=1),
    case("Gather", (N, 7), -2, axis=1),
    case("Gather", (5, 601), integers(33, low=0, high=5)),
    case("GatherElements", (4, 7), integers(3, 9, low=-7, high=7), axis=1),
    case("GatherND", (4, 5, 3), integers(N, 2, low=-4, high=4)),
    case("GatherND", (3, 5, 2), integers(3, 4, 1, low=0, high=5), batch_dims=1),
]

CHANNELS = [(3,), (3,), [0.1, -0.2, 0.3], [0.5, 1.0, 2.0]]
LAYERS = [
    *(case(op, (N, 37)) for op in ("Softmax", "LogSoftmax")),
    *(case(op, (N, 5, 19), axis=1) for op in ("Softmax", "LogSoftmax")),
    case("Softmax", (N, 2, 3), opset=11),
    case("Softmax", (2, 17011)),
    case("Gelu", (N, 19)),
    case("Gelu", (N, 19), approximate="tanh"),
    case("LayerNormalization", (N, 37), (37,), (37,)),
    case("LayerNormalization", (3, 2, 5), (2, 5), axis=1, stash_type=TensorProto.FLOAT, outputs=3),
    case("RMSNormalization", (N, 37), (37,), opset=23),
    case("BatchNormalization", (N, 3, 5), *CHANNELS),
    case("BatchNormalization", (4, 3, 5, 2), *CHANNELS, training_mode=1, outputs=3, oracle="reference"),
    case("BatchNormalization", (4, 3), *CHANNELS, opset=9),
    case("Dropout", (N, 5), 0.5, False, outputs=2),
    case("Dropout", (N, 5), 0.0, True),
    case("Conv", (N, 3, 7, 5), (5, 3, 3, 3), (5,), pads=[1, 1, 1, 1]),
    case("Conv", (2, 9, 9, 8), (7, 9, 3, 2), strides=[2, 3], pads=[0, 2, 1, 0]),
    case("Conv", (2, 4, 11), (6, 2, 3), group=2, dilations=[2], strides=[2], pads=[3, 0]),
    case("Conv", (2, 5, 6, 7), (5, 1, 3, 3), group=5, strides=[1, 2], auto_pad="SAME_LOWER"),
    case("Conv", (2, 3, 7, 7), (4, 3, 1, 1), strides=[2, 2]),
    case("Conv", (1, 2, 4, 5, 3), (3, 2, 2, 3, 2), auto_pad="VALID"),
    case("Conv", (2, 2, 13), (3, 2, 4), dilations=[2], strides=[3], pads=[7, 8]),
    case("Conv", (2, 47, 6, 5), (33, 47, 3, 3), auto_pad="SAME_UPPER"),
    case("MaxPool", (N, 3, 7, 7), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    case("MaxPool", (2, 3, 8), kernel_shape=[2], strides=[3], dilations=[2], ceil_mode=1),
    case("MaxPool", (2, 2, 5, 4), kernel_shape=[2, 2], outputs=2),
    case("MaxPool", (2, 2, 5, 4), kernel_shape=[2, 2], storage_order=1, outputs=2),
    case("AveragePool", (N, 3, 7, 6), kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]),
    case("AveragePool", (2, 1, 4), kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1),
    case("GlobalAveragePool", (N, 3, 5, 3)),
    case("GlobalMaxPool", (N, 3, 5)),
]

CONTROL = [
    case("LSTM", (5, N, 2), (1, 12, 2), (1, 12, 3), (1, 24), hidden_size=3, outputs=3),
    case(
        "LSTM",
        *((4, 3, 2), (2, 8, 2), (2, 8, 2), (2, 16), np.array([4, 0, 3], np.int32), (2, 3, 2), (2, 3, 2), (2, 6)),
        hidden_size=2,
        direction="bidirectional",
        outputs=3,
    ),
    case("LSTM", (3, 4, 2), (1, 12, 2), (1, 12, 3), hidden_size=3, layout=1, outputs=2, oracle="reference"),
    case("GRU", (4, 3, 2), (1, 9, 2), (1, 9, 3), (1, 18), hidden_size=3, direction="reverse", outputs=2),
    case("GRU", (4, 3, 2), (1, 9, 2), (1, 9, 3), (1, 18), hidden_size=3, linear_before_reset=1, clip=1.5),
    case("RNN", (4, 3, 2), (1, 3, 2), (1, 3, 3), hidden_size=3, activations=["Softsign"], outputs=2),
    case("If", Fed((), "bool", 1, 2), (N, 5), (5,), **BRANCHES),
    case("If", Fed((), "bool", 0, 1), (N, 5), (5,), **BRANCHES),
    case("If", True, (N, 5), (5,), **BRANCHES),
    case("Loop", 4, True, (N, 5), body=LOOP_BODY, outputs=2),
    case("Scan", (5,), (5, 3), body=SCAN_BODY, num_scan_inputs=1, scan_input_axes=[1], outputs=2),
    case(
        "Scan",
        (5,),
        (3, 5),
        body=SCAN_BODY,
        num_scan_inputs=1,
        scan_input_directions=[1],
        scan_output_axes=[-1],
        outputs=2,
    ),
    case("Scan", None, (2, 5), (2, 3, 5), body=SCAN_BODY, num_scan_inputs=1, opset=8, outputs=2),
]

ACTIVATIONS = ["Softplus", "LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Mish", "ThresholdedRelu"]
NORMS = ["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"]
PLACES = np.array([[2, -1, 2], [0, 0, 3]])  # with repeats
REGIONS = np.array([[0.5, 1, 4.2, 3.3], [-2, 0.2, 9, 2.4]], np.float32)

MORE_ARITHMETIC = [
    *(case(op, (N, 19)) for op in (*ACTIVATIONS, "Ceil", "Round", "Atan", "Sinh", "Cosh", "Asinh", "IsInf")),
    *(case(op, Fed((N, 5), low=-0.9, high=0.9)) for op in ("Tan", "Asin", "Acos", "Atanh")),
    *(case(op, positive(N, 5), opset=29, oracle="reference") for op in ("Expm1", "Log1p")),
    *(case(op, positive(N, 4, 3), axes=[-1, 1], keepdims=0, opset=13) for op in NORMS),
    *(case(op, integers(N, 5), integers(5)) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(case(op, integers(N, 6, low=0, high=3), axis=1, select_last_index=1) for op in ("ArgMax", "ArgMin")),
    case("Acosh", Fed((N, 5), low=1.1)),
    case("Swish", (N, 5), alpha=1.5, opset=24, oracle="reference"),
    case("PRelu", (N, 3, 5), (3, 1)),
    case("Mean", (N, 5), (5,), (1,)),
    case("Mod", (N, 5), positive(5), fmod=1),
    case("Mod", integers(N, 5), np.array([3, -3, 1, -1, 7])),
    case("BitwiseNot", integers(N, 5)),
    case("BitShift", Fed((N, 5), "uint8", 0, 256), Fed((5,), "uint8", 0, 8), direction="LEFT"),
    case("BitCast", Fed((N, 5), "int32", 2**29, 2**30), to=TensorProto.UINT32, opset=26, oracle="reference"),
    case("Hardmax", (N, 3, 4), opset=11),
    case("TopK", (N, 7, 2), [3], axis=1, largest=0, outputs=2),
    case("TopK", (N, 7), k=7, opset=9, outputs=2),
    case("CumSum", (N, 5, 2), 1, exclusive=1, reverse=1),
    case("CumProd", (2, 5), -1, opset=26, oracle="reference"),
    case("Einsum", (N, 3, 4), (4, 1, 2), (3, 5), equation="...ij,jkl,im->l...m"),
    case("Einsum", (3, N, 3), (3,), equation="iji,i"),
    case("Det", (2, 4, 4)),
    case("DFT", (N, 6, 1), 8, onesided=1),
    case("STFT", (2, 20, 1), 3, (6,)),
    case("MelWeightMatrix", 6, 32, 8000, np.float32(20), np.float32(3900)),
    case("SoftmaxCrossEntropyLoss", (3, 4, 2), integers(3, 2, low=0, high=4), positive(4), ignore_index=1, outputs=2),
    case("NegativeLogLikelihoodLoss", (N, 4), integers(N, low=0, high=4), positive(4), reduction="none"),
]

MORE_SHAPES = [
    *(case("ScatterElements", (2, 4), PLACES, (2, 3), axis=1, reduction=each) for each in ("add", "mul", "max", "min")),
    case("ScatterElements", (2, 4), PLACES, (2, 3), axis=1),
    case("Scatter", (2, 4), PLACES % 4, (2, 3), axis=1, opset=9),
    case("ScatterND", (4, N), np.array([[3], [-3]]), (2, N)),
    case("TensorScatter", (2, 1, 4, 3), (2, 1, 2, 3), [3, 1], mode="circular", opset=24, oracle="reference"),
    case("Trilu", (N, 4, 5), integers(low=-1, high=2), upper=0),
    case("EyeLike", (N, 5), k=1),
    case("OneHot", integers(N, 2, low=-6, high=6), 4, (2,), axis=1),
    case("ReverseSequence", (5, 3, 2), [5, 1, 3]),
    case("Compress", (N, 3), [True, False, True], axis=1),
    case("NonZero", [[0, 2], [1, 1]]),
    case("Unique", [4, 1, 4, 2], sorted=0, outputs=4),
    case("OptionalHasElement", (N, 2)),
    case("OptionalGetElement", (N, 2)),
    case("DepthToSpace", (N, 8, 2, 3), blocksize=2, opset=11, mode="CRD"),
    case("SpaceToDepth", (N, 2, 4, 6), blocksize=2, opset=9),
]

IMAGES = [
    case("ConvTranspose", (N, 4, 3, 4), (4, 3, 3, 2), (6,), group=2, strides=[2, 3], output_padding=[1, 0]),
    case("ConvTranspose", (2, 3, 5), (3, 2, 3), strides=[2], dilations=[2], pads=[3, 1]),
    case("ConvTranspose", (2, 3, 5), (3, 2, 4), strides=[3], auto_pad="SAME_LOWER"),
    case("ConvTranspose", (1, 2, 2, 3, 2), (2, 1, 3, 3, 2), strides=[2, 1, 2], output_shape=[4, 4, 4]),
    case("AveragePool", (N, 3, 6, 4), kernel_shape=[3, 4], strides=[3, 4]),
    case("LpPool", (N, 2, 7), kernel_shape=[3], strides=[2], pads=[1, 1], p=3),
    case("GlobalLpPool", (N, 2, 3, 4)),
    case("MaxUnpool", (1, 2, 2), np.array([[[0, 3], [6, 8]]]), [1, 2, 5], kernel_shape=[2], strides=[2]),
    case("Col2Im", (N, 12, 6), [4, 5], [2, 3], strides=[2, 1]),
    case("LRN", (N, 6, 2, 3), size=3, alpha=0.5),
    case("MeanVarianceNormalization", (N, 2, 3, 4)),
    case("LpNormalization", (N, 5), p=1),
    case("InstanceNormalization", (N, 3, 7), (3,), (3,)),
    case("GroupNormalization", (N, 6, 2, 3), (6,), (6,), num_groups=2),
    case("Upsample", (N, 2, 3, 4), scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
    case("Resize", (N, 2, 5, 4), np.float32([1, 1, 0.6, 2.5]), opset=10),
    case("Resize", (N, 2, 3, 4), None, np.float32([1, 1, 1.5, 0.7]), mode="linear"),
    case("Resize", (2, 2, 9, 4), None, None, [4, 7], axes=[2, 3], mode="cubic", antialias=1, exclude_outside=1),
    *(
        case("GridSample", (2, 3, 4, 5), (2, 3, 2, 2), mode=mode, padding_mode=padding, align_corners=corners)
        for mode, corners in (("linear", 0), ("nearest", 1))
        for padding in ("zeros", "border", "reflection")
    ),
    case("GridSample", (N, 2, 4, 5), (N, 3, 2, 2), mode="cubic"),
    case("AffineGrid", (2, 2, 3), [2, 1, 3, 4], oracle="reference"),
    case("RoiAlign", (2, 3, 5, 6), REGIONS, [1, 0], output_height=2, output_width=3, sampling_ratio=2),
    case("MaxRoiPool", (2, 3, 5, 6), np.float32([[1, 0.6, 1, 4.2, 3.3], [0, -1.5, 0, 9, 2]]), pooled_shape=[2, 3]),
    case("DeformConv", (2, 4, 4, 3), (2, 2, 2, 2), (2, 16, 3, 2), (2,), (2, 8, 3, 2), group=2, offset_group=2),
]

GROUPED, BLOCKS = "com.microsoft.GroupQueryAttention", "com.microsoft.GatherBlockQuantized"
LASTS, CODES = np.array([3, 2], np.int32), np.random.default_rng(0).integers(0, 256, (3, 32), np.uint8)
LENGTHS, SEEN = np.array([4, 2], np.int32), np.array([[1, 1, 1, 1], [0, 1, 1, 0]], np.int32)
FUSED = [
    *(case(f"com.microsoft.{op}", (N, 3, 5), (5,)) for op in ("BiasGelu", "FastGelu")),
    *(case(f"com.microsoft.{op}", (N, 5)) for op in ("Gelu", "QuickGelu")),
    case("com.microsoft.FusedMatMul", (2, 4, 3), (5, 4), transA=1, transB=1, alpha=0.5),
    case("SimplifiedLayerNormalization", (N, 3, 5), (5,), axis=-1, opset=16),
    case("com.microsoft.SkipLayerNormalization", (2, 3, 5), (2, 3, 5), (5,), (5,), (5,), epsilon=1e-5),
    case("com.microsoft.SkipSimplifiedLayerNormalization", (2, 3, 5), (2, 3, 5), (5,), (5,), epsilon=1e-5),
    case("com.microsoft.EmbedLayerNormalization", SEEN * 2, SEEN, (3, 5), (6, 5), (2, 5), (5,), (5,), SEEN, outputs=2),
    case("com.microsoft.Attention", (2, 4, 5), (5, 18), (18,), LENGTHS, num_heads=2),
    case("com.microsoft.Attention", (2, 4, 5), (5, 12), (12,), SEEN, None, (2, 2, 4, 4), num_heads=2, scale=0.3),
    case(
        "com.microsoft.Attention",
        (2, 4, 5),
        (5, 14),
        (14,),
        np.int32([4, 3, 0, 1]),
        num_heads=2,
        qkv_hidden_sizes=[4, 4, 6],
    ),
    case(
        "com.microsoft.Attention",
        (2, 3, 5),
        (5, 12),
        (12,),
        None,
        (2, 2, 2, 4, 2),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case("com.microsoft.MultiHeadAttention", (2, 3, 6), (2, 4, 6), (2, 4, 4), (16,), SEEN, num_heads=2),
    case("com.microsoft.MultiHeadAttention", (2, 3, 6), (2, 5, 6), (2, 5, 6), num_heads=2, unidirectional=1),
    case("LayerNormalization", (2, 3, 5), (5,), (5,), epsilon=1e-5, opset=14),
    case("com.microsoft.FusedConv", (2, 2, 5, 4), (3, 2, 3, 3), (3,), (2, 3, 3, 2), activation="Relu"),
    *(
        case("com.microsoft.FusedConv", (1, 2, 5), (3, 2, 3), pads=[1, 1], activation=name, activation_params=numbers)
        for name, numbers in (("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.1, 0.4]), ("LeakyRelu", [0.3]))
    ),
    case("com.microsoft.FusedGemm", (3, 4), (5, 4), (5,), transB=1, activation="LeakyRelu", activation_alpha=0.3),
    case("com.microsoft.FusedGemm", (3, 4), (4, 5), activation="Tanh"),
    case("com.microsoft.RotaryEmbedding", (2, 4, 12), np.int64(SEEN) + 2, *waves(3)),
    case(
        "com.microsoft.RotaryEmbedding",
        (2, 3, 4, 6),
        [1],
        *waves(2),
        interleaved=1,
        rotary_embedding_dim=4,
        num_heads=3,
    ),
    case(
        GROUPED,
        (2, 4, 64),
        *[None] * 4,
        LASTS,
        np.array(4, np.int32),
        *waves(8),
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
        outputs=3,
    ),
    case(
        GROUPED,
        (2, 4, 32),
        (2, 4, 16),
        (2, 4, 16),
        None,
        None,
        LASTS,
        np.array(4, np.int32),
        num_heads=4,
        kv_num_heads=2,
        softcap=1.5,
        local_window_size=2,
        scale=0.4,
        outputs=3,
    ),
    case(BLOCKS, np.int8(CODES % 16 - 8).astype(ml_dtypes.int4), [[2, 0], [1, 2]], (3, 2), block_size=16),
    case(
        BLOCKS,
        np.int8(CODES % 16).astype(ml_dtypes.uint4),
        [2, 0],
        (3, 2),
        np.int8(CODES[:, :2] % 16).astype(ml_dtypes.uint4),
        block_size=16,
    ),
    case(BLOCKS, CODES[:, :24], [2, -3], (3, 3), CODES[:, :2], block_size=16),
    case(BLOCKS, CODES, [1], (3, 2), block_size=16, bits=8),
]


def with_past(new, held, lasts, *positions, **attributes):
    rows, lengths = len(lasts), (np.int32(lasts), np.array(max(lasts) + 1, np.int32))
    fed = (rows, new, 32), *[(rows, new, 16)] * 2, *[(rows, 1, held, 16) if held else None] * 2
    return case(
        GROUPED,
        *fed,
        *lengths,
        *waves(8),
        *positions,
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
        outputs=3,
        **attributes,
    )


WITH_PAST = [
    with_past(1, 6, [1, 3]),
    with_past(2, 3, [4], [[5, 2]], local_window_size=3),
    with_past(3, 0, [2, 2], [[2, 0, 5], [1, 1, 3]]),
    with_past(2, 3, [5], local_window_size=3, sliding_window_cache=1),
]


def levels(*shape, kind="uint8"):
    """A fed tensor of bytes. Signed ones leave a bit spare, since onnxruntime's sums of pairs saturate on some CPUs."""
    return Fed(shape, kind, *((0, 256) if kind == "uint8" else (-64, 64)))


def grid(scale, zero, kind="uint8"):
    return np.array(scale, np.float32), np.array(zero, kind)


def interleaved(*grids):
    return [each for part in zip(*grids, strict=True) for each in part]


IN, OTHER, OUT, SIGNED = grid(0.031, 120), grid(0.017, 99), grid(0.043, 111), grid(0.029, -3, "int8")
COLUMNS = grid([0.011, 0.007, 0.013] * 4, [0] * 12, "int8")
WEIGHTS, BIAS = levels(5, 12, kind="int8"), np.linspace(-1, 1, 12, dtype=np.float32)
INTEGER = [
    case(f"com.microsoft.{op}", *inputs, **attributes)
    for op, inputs, attributes in (
        ("DynamicQuantizeMatMul", ((2, 3, 5), WEIGHTS, *COLUMNS, BIAS), {}),
        ("MatMulIntegerToFloat", (levels(2, 3, 5), WEIGHTS, *interleaved(IN, COLUMNS), BIAS), {}),
        ("QGemm", (levels(5, 3), *IN, WEIGHTS, *COLUMNS, np.int32(BIAS * 900), *OUT), {"transA": 1, "alpha": 0.5}),
        ("QGemm", (levels(3, 5), *IN, levels(4, 5), *OTHER), {"transB": 1}),
        *((op, (levels(3, 5), *IN, levels(5), *OTHER, *OUT), {}) for op in ("QLinearAdd", "QLinearMul")),
        ("QLinearSigmoid", (levels(3, 5), *IN, *grid(1 / 256, 0)), {}),
        ("QLinearLeakyRelu", (levels(3, 5, kind="int8"), *SIGNED, *grid(0.013, -50, "int8")), {"alpha": 0.2}),
        *(("QLinearSoftmax", (levels(2, 3, 4), *IN, *grid(1 / 255.9, 0)), {"axis": 1, "version": n}) for n in (11, 13)),
        ("QLinearAveragePool", (levels(1, 2, 5, 4), *IN, *OUT), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("QLinearGlobalAveragePool", (levels(2, 3, 3, 4), *IN, *OUT), {"channels_last": 1}),
        ("QLinearConcat", (*OUT, levels(2, 3), *IN, levels(2, 4), *OTHER), {"axis": -1}),
        ("QLinearWhere", (truths(2, 3), levels(2, 3), *IN, levels(2, 3), *OTHER, *OUT), {}),
        (
            "QAttention",
            (levels(2, 4, 5), WEIGHTS, BIAS, IN[0], COLUMNS[0], LENGTHS, IN[1], COLUMNS[1]),
            {"num_heads": 2},
        ),
        (
            "QEmbedLayerNormalization",
            (
                SEEN * 2,
                SEEN,
                levels(3, 5),
                levels(6, 5),
                levels(2, 5),
                levels(5),
                levels(5),
                SEEN,
                *interleaved(IN, OTHER, OUT, IN, OTHER),
            ),
            {"epsilon": 1e-5, "outputs": 2},
        ),
        (
            "DynamicQuantizeLSTM",
            (
                (3, 2, 5),
                levels(2, 5, 12, kind="int8"),
                levels(2, 3, 12, kind="int8"),
                (2, 24),
                *[None] * 4,
                *grid([0.011, 0.007], [0, 0], "int8"),
                *(np.stack([each] * 2) for each in COLUMNS),
            ),
            {"hidden_size": 3, "direction": "bidirectional", "outputs": 3},
        ),
    )
]
#: Scaler and Normalizer yield float32 from any type, which is too coarse for finite differences.
TABULAR = [
    case("ai.onnx.ml.Scaler", integers(N, 3), offset=[1.0, -2.5, 0.0], scale=[0.5, 2.0, -1.0]),
    *(case("ai.onnx.ml.Normalizer", integers(9, 2, low=-2, high=2), norm=norm) for norm in ("MAX", "L1", "L2")),
    case("ai.onnx.ml.Imputer", (N, 2), imputed_value_floats=[1.0, 2.0], replaced_value_float=np.nan),
    case("ai.onnx.ml.Imputer", integers(4, 2, low=0, high=3), imputed_value_int64s=[7, 8], replaced_value_int64=1),
    case("ai.onnx.ml.Binarizer", (N, 3), threshold=0.5),
    case("ai.onnx.ml.OneHotEncoder", integers(N, 2, low=0, high=4), cats_int64s=[3, 0, 1]),
    case("ai.onnx.ml.FeatureVectorizer", integers(3, 2), integers(3, 3), inputdimensions=[3, 2]),
    case("ai.onnx.ml.ArrayFeatureExtractor", (N, 4), [3, 0]),
    case("ai.onnx.ml.ArrayFeatureExtractor", (4,), integers(3, 1, low=0, high=4)),
    case("ai.onnx.ml.ZipMap", (N, 3), classlabels_int64s=[1, 2, 5]),
]

CASES = [*ARITHMETIC, *SHAPES, *LAYERS, *CONTROL, *MORE_ARITHMETIC, *MORE_SHAPES, *IMAGES, *FUSED]
CASES += [*WITH_PAST, *INTEGER, *TABULAR]


def instantiate(case, dtype, rows):
    """The model, and a batch that is the same numbers in either precision."""
    random = np.random.default_rng(1)
    batch, constants, names = {}, [], []
    for position, spec in enumerate(case.inputs):
        names.append("" if spec is None else f"in{position}")
        if isinstance(spec, Fed):
            shape = [rows if extent == N else extent for extent in spec.shape]
            if spec.kind == "float":
                batch[names[-1]] = random.uniform(spec.low, spec.high, shape).astype(np.float32).astype(dtype)
            else:
                batch[names[-1]] = random.integers(spec.low, spec.high, shape).astype(spec.kind)
        elif spec is not None:
            array = np.asarray(spec)
            array = array.astype(dtype) if array.dtype.kind == "f" and not isinstance(spec, np.ndarray) else array
            constants.append(helper.make_node("Constant", [], names[-1:], value=numpy_helper.from_array(array)))
    outputs = [f"out{position}" for position in range(case.outputs)]
    precision = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    attributes = {key: precision if key == "stash_type" else value for key, value in case.attributes.items()}
    if "version" in attributes:  # QLinearSoftmax has an attribute with the name of a case's own field
        attributes["opset"] = attributes.pop("version")
    domain, _, op_type = case.op.rpartition(".")
    node = helper.make_node(op_type, names[:1] if case.op == "If" else names, outputs, domain=domain, **attributes)
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in batch.items()
    ]
    graph = helper.make_graph(
        [*constants, node], "case", inputs, [helper.make_empty_tensor_value_info(o) for o in outputs]
    )
    opsets = [
        helper.make_opsetid("", case.opset),
        *(helper.make_opsetid(each, 1) for each in ("com.microsoft", "ai.onnx.ml")),
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), batch
