"""What onnxruntime's quantizers and optimizer write for integer arithmetic. These run, and pass no gradient."""

from functools import partial

from benday.importer.converters.fused import attention, embed_and_normalize, plus
from benday.importer.converters.quantized import integer_sums, to_levels
from benday.importer.converters.recurrent import recurrent
from benday.importer.node import MICROSOFT, OnnxNode, converter_for, converts
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, FLOAT64, UINT8, require
from benday.ops.compose import cast, concat, move_axis, reduce, reshape, where


def _real(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (cast(levels, scale.dtype) - cast(zero, scale.dtype) if zero else cast(levels, scale.dtype)) * scale


def _single(node: OnnxNode, position: int) -> Tensor | None:
    given = node.optional(position)
    require(not given or given.size == 1, f"its input {position} must be one scale or zero point for the whole tensor")
    return given and reshape(given, ())


def _operand(node: OnnxNode, position: int) -> Tensor:
    """Dequantize the input at `position`, which its scale and zero point follow."""
    return _real(
        node.input(position), _single(node, position + 1) or node.input(position + 1), _single(node, position + 2)
    )


def _result(node: OnnxNode, y: Tensor, position: int, like: Tensor) -> Tensor:
    """Quantize a result. `position` is that of its scale among the inputs, and its zero point follows."""
    zero = _single(node, position + 1)
    return to_levels(y / cast(_single(node, position) or node.input(position), y.dtype), zero, (zero or like).dtype)


def _in_own_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the levels, scale and zero point that spread the tensor's values, and zero, over a byte."""
    if not x.size:
        return cast(x, UINT8), x.like(1), x.graph.constant(0, UINT8)
    low = reduce("ReduceMin", x, keepdims=False).apply("Min", 0)
    span = reduce("ReduceMax", x, keepdims=False).apply("Max", 0) - low
    scale = where(span.apply("Equal", 0), 1, span / 255)
    zero = to_levels(-low / scale, None, UINT8)
    return to_levels(x / scale, zero, UINT8), scale, zero


def _product(node: OnnxNode, left: Tensor, right: Tensor, scale: Tensor, *zeros: Tensor | None) -> Tensor:
    return cast(cast(integer_sums(node, left, right, (zeros[0], zeros[1])), FLOAT32), scale.dtype) * scale


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_product(node: OnnxNode) -> Tensor:
    levels, scale, zero = _in_own_range(node.x)
    return plus(_product(node, levels, node.input(1), scale * node.input(2), zero, node.optional(3)), node.optional(4))


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def product_as_float(node: OnnxNode) -> Tensor:
    left, right, left_scale, right_scale = map(node.input, range(4))
    return plus(
        _product(node, left, right, left_scale * right_scale, _single(node, 4), node.optional(5)), node.optional(6)
    )


@converts("QGemm", domain=MICROSOFT)
def integer_gemm(node: OnnxNode) -> Tensor:
    left, right = (
        move_axis(node.input(position), 0, 1) if node.get(flag) else node.input(position)
        for position, flag in ((0, "transA"), (3, "transB"))
    )
    sums, bias = integer_sums(node, left, right, (_single(node, 2), node.optional(5))), node.optional(6)
    factor = node.input(1) * node.input(4) * float(node.get("alpha", 1))
    y = cast(plus(sums, bias and cast(bias, FLOAT64)), FLOAT32) * factor
    return _result(node, y, 7, left) if node.optional(7) else y


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def on_two_operands(node: OnnxNode) -> Tensor:
    return _result(
        node, _operand(node, 0).apply(node.proto.op_type.removeprefix("QLinear"), _operand(node, 3)), 6, node.x
    )


@converts("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domain=MICROSOFT)
@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def on_one_operand(node: OnnxNode) -> Tensor:
    op_type, channels = node.proto.op_type.removeprefix("QLinear"), -1 if node.get("channels_last") else 1
    x, convert = _operand(node, 0), converter_for("", op_type)
    assert convert
    y = convert(node.standing_for(op_type, node.get("opset", 19), [x if channels == 1 else move_axis(x, -1, 1)]))
    y = y if isinstance(y, Tensor) else next(filter(None, y))
    if op_type == "Softmax":  # onnxruntime takes a whole number of levels for a probability of one
        return to_levels(y * (1 / node.input(3)).apply("Floor"), _single(node, 4), node.x.dtype)
    return _result(node, y if channels == 1 else move_axis(y, 1, -1), 3, node.x)


@converts("QLinearConcat", domain=MICROSOFT)
def integer_concat(node: OnnxNode) -> Tensor:
    parts = [
        _result(node, _operand(node, position), 0, node.input(position)) for position in range(2, len(node.inputs), 3)
    ]
    return concat(parts, node.axis(parts[0].rank))


@converts("QLinearWhere", domain=MICROSOFT)
def integer_where(node: OnnxNode) -> Tensor:
    return _result(node, where(node.x, _operand(node, 1), _operand(node, 4)), 7, node.input(1))


@converts("QAttention", domain=MICROSOFT)
def integer_attention(node: OnnxNode) -> list[Tensor]:
    x, weights = _real(node.x, node.input(3), _single(node, 6)), _real(node.input(1), node.input(4), node.optional(7))
    return attention(node.standing_for("Attention", 0, [x, weights, *map(node.optional, (2, 5, 8))]))


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def embed_from_integers(node: OnnxNode) -> list[Tensor]:
    def widened(position: int, levels: Tensor) -> Tensor:
        return _real(levels, node.input(position + 6), node.optional(position + 11))

    return embed_and_normalize(node.standing_for("EmbedLayerNormalization", 0, node.inputs[:8]), widened)


@converts("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(node: OnnxNode) -> list[Tensor]:
    """Convert a quantized LSTM.

    As in onnxruntime, the whole input is rounded to one range, and the state to its own at each step.
    """

    def weights(position: int) -> Tensor:
        levels = move_axis(node.input(position), 1, 2)
        scale, zero = (node.input(2 * position + base) for base in (6, 7))
        per_row = partial(reshape, shape=(levels.shape[0], scale.size // levels.shape[0], 1))
        return _real(levels, per_row(scale), per_row(zero))

    def rounded(x: Tensor) -> Tensor:
        return _real(*_in_own_range(x))

    return recurrent(
        node.standing_for("LSTM", 14, [rounded(node.x), weights(1), weights(2), *node.inputs[3:8]]), rounded
    )
