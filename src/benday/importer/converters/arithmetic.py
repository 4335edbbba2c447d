"""Elementwise arithmetic, logic and casts."""

from functools import reduce as fold

import numpy as np
import onnx

from benday.importer.node import OnnxNode, converts, supported_dtype
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, FLOAT64, is_float, require
from benday.ops.compose import cast, full, reshape, where, widen


def _aligned(node: OnnxNode) -> tuple[Tensor, Tensor]:
    """Return the two operands, ready to broadcast.

    Before opset 7, `axis` says where the second operand's axes lie among the first's.
    """
    a, b = node.operands
    if node.get("broadcast") and "axis" in node.attributes:
        b = reshape(b, (*b.shape, *[1] * (a.rank - node.axis() - b.rank)))
    return a, b


@converts(
    *("Add", "Sub", "Mul", "Div", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
def binary(node: OnnxNode) -> Tensor:
    return node.graph.emit(node.proto.op_type.removeprefix("Bitwise"), *_aligned(node))


@converts("Max", "Min")
def extremum(node: OnnxNode) -> Tensor:
    return fold(lambda a, b: a.apply(node.proto.op_type, b), node.operands)


@converts("Mean")
def average(node: OnnxNode) -> Tensor:
    return cast(node.graph.emit("Sum", *map(widen, node.operands)) / len(node.operands), node.x.dtype)


@converts("Ceil")
def ceiling(node: OnnxNode) -> Tensor:
    return -(-node.x).apply("Floor")


@converts("Pow")
def power(node: OnnxNode) -> Tensor:
    base, exponent = _aligned(node)
    dtype = FLOAT64 if is_float(exponent.dtype) and not is_float(base.dtype) else base.dtype
    return cast(cast(base, dtype).apply("Pow", cast(exponent, dtype)), base.dtype)


def modulo(a: Tensor, b: Tensor | int) -> Tensor:
    """Return the remainder of `a` divided by `b`, with the sign of `b`."""
    rest, b = a.apply("Remainder", b), a.like(b)
    is_off = rest.apply("Less", 0).apply("Xor", b.apply("Less", 0)).apply("And", rest.apply("Equal", 0).apply("Not"))
    return where(is_off, rest + b, rest)


@converts("Mod")
def remainder(node: OnnxNode) -> Tensor:
    return node.x.apply("Remainder", node.input(1)) if node["fmod"] else modulo(node.x, node.input(1))


@converts("BitwiseNot")
def complement(node: OnnxNode) -> Tensor:
    return node.x.apply("Xor", node.graph.constant(~np.zeros((), node.x.dtype)))


@converts("BitShift")
def shift(node: OnnxNode) -> Tensor:
    (x, places), is_left = node.operands, node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    fits = places.apply("GreaterOrEqual", 0).apply("And", places.apply("Less", 8 * x.dtype.itemsize))
    beyond = 0 if is_left else -cast(x.apply("Less", 0), x.dtype)
    return where(fits, x.apply("ShiftLeft" if is_left else "ShiftRight", where(fits, places, 0)), beyond)


@converts("IsInf")
def is_infinite(node: OnnxNode) -> Tensor:
    found = full(node.graph, node.x.shape, False, BOOL)
    for name, value in (("detect_positive", np.inf), ("detect_negative", -np.inf)):
        found = found.apply("Or", node.x.apply("Equal", value)) if node[name] else found
    return found


def clipped(x: Tensor, low: Tensor | float | None, high: Tensor | float | None) -> Tensor:
    """Clip `x` to the bounds. A value that equals a bound keeps its gradient, as in PyTorch."""
    for bound, beyond in ((low, "Less"), (high, "Greater")):
        x = x if bound is None else where(x.apply(beyond, bound), bound, x)
    return x


@converts("Clip")
def clip(node: OnnxNode) -> Tensor:
    return clipped(node.x, node.optional(1) or node.get("min"), node.optional(2) or node.get("max"))


@converts("Cast")
def cast_to(node: OnnxNode) -> Tensor:
    code = onnx.TensorProto.DataType.Value(node["to"].upper()) if node.opset < 6 else node["to"]
    return node.x.apply("Cast", to=supported_dtype(code))


@converts("CastLike")
def cast_like(node: OnnxNode) -> Tensor:
    return node.x.apply("Cast", to=node.input(1).dtype)


@converts("BitCast")
def reinterpret(node: OnnxNode) -> Tensor:
    dtype = supported_dtype(node["to"])
    require(dtype.itemsize == node.x.dtype.itemsize, f"{dtype.name} has another width")
    return node.x.apply("Cast" if dtype.itemsize == 1 or dtype == node.x.dtype else "BitCast", to=dtype)
