"""Activations. Some have function bodies in ONNX, but those overflow, and their gradients are then NaN."""

import math
from collections.abc import Callable

from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import broadcast_shapes, require
from benday.ops.arrays.reductions import best_position
from benday.ops.compose import along, cast, iota, reshape, where, widen


def softplus(x: Tensor) -> Tensor:
    return x.apply("Max", 0) + (-x.apply("Abs")).apply("Exp").apply("Log1p")


def leaky(x: Tensor, alpha: Tensor | float) -> Tensor:
    return where(x.apply("Greater", 0), x, x * alpha)


def thresholded(x: Tensor, alpha: float) -> Tensor:
    return where(x.apply("Greater", alpha), x, 0)


def elu(x: Tensor, alpha: float, inner: float = 1) -> Tensor:
    is_positive = x.apply("Greater", 0)
    return where(is_positive, x, (where(is_positive, 0, x) * inner).apply("Expm1") * alpha)


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    line = x * alpha + beta
    return where(line.apply("LessOrEqual", 0), 0, where(line.apply("GreaterOrEqual", 1), 1, line))


#: Each takes x and the op's attributes. At a kink the gradient is PyTorch's.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Softplus": softplus,
    "LeakyRelu": leaky,
    "Elu": elu,
    "Selu": lambda x, alpha, gamma: elu(x, alpha) * gamma,
    "Celu": lambda x, alpha: elu(x, alpha, 1 / alpha),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6, 0.5),
    "Mish": lambda x: x * softplus(x).apply("Tanh"),
    "Swish": lambda x, alpha: x * (x * alpha).apply("Sigmoid"),
    "ThresholdedRelu": thresholded,
}


@converts(*ACTIVATIONS)
def activation(node: OnnxNode) -> Tensor:
    attributes = {name: node[name] for name in ("alpha", "beta", "gamma") if name in node.attributes}
    return cast(ACTIVATIONS[node.proto.op_type](widen(node.x), **attributes), node.x.dtype)


@converts("PRelu")
def parametric_relu(node: OnnxNode) -> Tensor:
    x, slope = node.operands
    slope = along(slope, 1, x.rank) if node.opset < 7 and slope.rank == 1 and x.rank > 1 else slope
    require(broadcast_shapes(x.shape, slope.shape) == x.shape, "its slope does not fit its input")
    return leaky(x, slope)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: OnnxNode) -> Tensor:
    x, axis = node.x, node.axis()
    if node.opset < 13:  # these flatten from the axis on
        x = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    if node.proto.op_type != "Hardmax":
        return reshape(x.apply(node.proto.op_type, axis=axis), node.x.shape)
    is_first_best = iota(node.graph, x.shape, axis).apply("Equal", best_position(x, axis))
    return reshape(cast(is_first_best, x.dtype), node.x.shape)


@converts("Gelu")
def gelu(node: OnnxNode) -> Tensor:
    return node.x.apply("Gelu", approximate=node.choice("approximate", "none", "tanh"))
