"""Elementwise ops, casts, reductions and matrix products."""

from functools import reduce as fold

from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, broadcast_shapes, is_float, normalize_axis, require
from benday.onnx_io.node import Node, converts, supported_dtype
from benday.ops.compose import cast, move_axis, reduce, where


@converts(
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Floor", "Relu", "Reciprocal", "Sqrt", "Exp", "Log"),
    *("Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("IsNaN", "Not", "And", "Or", "Xor", "Where", "Sum", "Identity", "MatMul"),
)
def same_op(node: Node) -> Tensor:
    return node.graph.emit(node.proto.op_type, *node.operands)


@converts("Max", "Min")
def extremum(node: Node) -> Tensor:
    return fold(lambda a, b: a.apply(node.proto.op_type, b), node.operands)


@converts("Pow")
def power(node: Node) -> Tensor:
    base, exponent = node.operands
    dtype = FLOAT64 if is_float(exponent.dtype) and not is_float(base.dtype) else base.dtype
    return cast(cast(base, dtype).apply("Pow", cast(exponent, dtype)), base.dtype)


@converts("Clip")
def clip(node: Node) -> Tensor:
    """A value that equals a bound keeps its gradient, as in PyTorch."""
    y = node.x
    for name, position, beyond in (("min", 1, "Less"), ("max", 2, "Greater")):
        bound = node.optional(position) or node.get(name)
        if bound is not None:
            y = where(y.apply(beyond, bound), bound, y)
    return y


@converts("Cast")
def cast_to(node: Node) -> Tensor:
    return node.x.apply("Cast", to=supported_dtype(node["to"]))


@converts("CastLike")
def cast_like(node: Node) -> Tensor:
    return node.x.apply("Cast", to=node.input(1).dtype)


def reduced_axes(node: Node) -> list[int]:
    axes = node.setting("axes", 1) or ([] if node.get("noop_with_empty_axes") else range(node.x.rank))
    return [normalize_axis(axis, node.x.rank) for axis in axes]


@converts("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def reduction(node: Node) -> Tensor:
    return reduce(node.proto.op_type, node.x, reduced_axes(node), bool(node["keepdims"]))


@converts("Gemm")
def gemm(node: Node) -> Tensor:
    a, b, c = node.x, node.input(1), node.optional(2)
    require(b.rank == 2 and (a.rank == 2 or node.opset >= 29), "its operands must be matrices")
    a = move_axis(a, -1, -2) if node["transA"] and a.rank > 1 else a
    y = _scaled(a.apply("MatMul", move_axis(b, 0, 1) if node["transB"] else b), node["alpha"])
    if c is None or node["beta"] == 0:
        return y
    require(broadcast_shapes(y.shape, c.shape) == y.shape, f"its bias does not fit the product's shape {list(y.shape)}")
    return y + _scaled(c, node["beta"])


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if is_float(x.dtype) else cast(cast(x, FLOAT64) * factor, x.dtype)
