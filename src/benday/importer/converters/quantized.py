"""Quantization. A quantized constant stays as it is stored, and each step widens it where it is used."""

from functools import partial
from functools import reduce as fold

import numpy as np

from benday.base.sizes import ceil_divide
from benday.importer.converters.arithmetic import clipped
from benday.importer.converters.spatial import sliding_of
from benday.importer.node import MICROSOFT, OnnxNode, converts, supported_dtype
from benday.ir.graph import Tensor
from benday.ir.types import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    SUPPORTED,
    UINT8,
    DType,
    is_float,
    normalize_axis,
    require,
    widened,
)
from benday.ops.compose import along, cast, expand, reshape, take, transpose, unsqueeze, widen
from benday.ops.control_flow.checks import checked_index
from benday.ops.layers.quantized import unpacked


def _spread(node: OnnxNode, factors: Tensor) -> Tensor:
    """Shape scales or zero points, per tensor, per axis or per block, to broadcast against the node's input."""
    x, block = node.x, node.get("block_size")
    if factors.size == 1:
        return reshape(factors, ())
    axis = normalize_axis(node.get("axis", 1), x.rank)
    if not block:
        require(factors.shape == (x.shape[axis],), f"it needs one scale and zero point for each entry of axis {axis}")
        return along(factors, axis, x.rank)
    blocked = (*x.shape[:axis], ceil_divide(x.shape[axis], block), *x.shape[axis + 1 :])
    require(factors.shape == blocked, f"blocks of {block} need scales and zero points of shape {list(blocked)}")
    return _repeated(factors, axis, block, x.shape[axis])


def _repeated(x: Tensor, axis: int, times: int, extent: int) -> Tensor:
    spread = expand(unsqueeze(x, axis + 1), (*x.shape[: axis + 1], times, *x.shape[axis + 1 :]))
    return take(reshape(spread, (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])), {axis: range(extent)})


def _before_rounding(x: Tensor, dtype: DType) -> Tensor | None:
    """Return the float levels that a QuantizeLinear made `x` from, through any views in between.

    They have a gradient.
    """
    views = []
    while x.producer and x.producer.definition.is_view:
        views.append(x.producer)
        x = x.producer.inputs[0]
    if not x.producer or "is_exact" not in x.producer.attributes:
        return None
    return fold(lambda y, view: y.apply(view.type, **view.attributes), views[::-1], cast(x.producer.inputs[0], dtype))


def _decoded(x: Tensor, dtype: DType, rows: Tensor | None = None) -> Tensor:
    """Return `x`, or only its `rows`, as `dtype`.

    A constant of a type that kernels lack, such as int4 or float8, looks each of its bytes up in a table.
    """
    if x.dtype in SUPPORTED:
        require(not rows, f"its table cannot be {x.dtype.name}")
        return _before_rounding(x, dtype) or cast(x, dtype)
    require(x.value is not None and x.dtype.itemsize == 1, f"the element type {x.dtype.name} is only for constants")
    assert x.value is not None
    table = x.graph.constant(np.arange(256, dtype=UINT8).view(x.dtype).astype(FLOAT32), dtype)
    codes = x.graph.constant(x.value.view(UINT8))
    return table.apply("Gather", cast(codes.apply("Gather", rows, axis=0) if rows else codes, INT64), axis=0)


@converts("DequantizeLinear", any_type=True)
@converts("DequantizeLinear", domain=MICROSOFT, any_type=True)
def dequantize(node: OnnxNode) -> Tensor:
    scale, zero = node.input(1), node.optional(2)
    dtype = supported_dtype(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    require(dtype in SUPPORTED and is_float(dtype), f"it cannot yield {dtype.name}")
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    levels = _decoded(node.x, wide)
    levels = levels - _spread(node, _decoded(zero, wide)) if zero else levels
    return cast(levels * _spread(node, _decoded(scale, wide)), dtype)


def to_levels(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Round `x`, add the zero point, and saturate to the integer type `dtype`.

    A DequantizeLinear that reads the result passes its gradient straight through the rounding, within range.
    """
    require(not is_float(dtype), f"it cannot yield {dtype.name}")
    levels, limits = widen(x).apply("RoundThrough"), np.iinfo(dtype)
    levels = clipped(levels + cast(zero, levels.dtype) if zero else levels, int(limits.min), int(limits.max))
    return levels.apply("Cast", to=dtype, is_exact=True)


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantize(node: OnnxNode) -> Tensor:
    scale, zero = _spread(node, node.input(1)), node.optional(2)
    dtype = zero.dtype if zero else supported_dtype(node["output_dtype"]) if node.get("output_dtype") else UINT8
    precision = supported_dtype(node["precision"]) if node.get("precision") else scale.dtype
    precision = precision if is_float(precision) else FLOAT64
    return to_levels(cast(node.x, precision) / cast(scale, precision), zero and _spread(node, zero), dtype)


@converts("MatMulNBits", domain=MICROSOFT)
def matmul_with_packed_weights(node: OnnxNode) -> Tensor:
    x, rows, block = node.x, node["N"], node["block_size"]
    require(not node.optional(4), "group indices are not supported")
    require(rows > 0 and block > 0, f"it has {rows} columns in blocks of {block}")
    node.require_usual(weight_prepacked=0)
    given = filter(None, (node.input(1), node.input(2), node.optional(3)))
    tables = (reshape(tensor, (rows, tensor.size // rows)) for tensor in given)
    form = {"bits": node.get("bits", 4), "block": block, "length": node["K"], "dtype": x.dtype}
    y, bias = x.apply("MatMul", transpose(x.graph.emit("DecodeBlocks", *tables, **form), (1, 0))), node.optional(5)
    return y + bias if bias else y


@converts("GatherBlockQuantized", domain=MICROSOFT, any_type=True)
def gather_from_blocks(node: OnnxNode) -> Tensor:
    """Gather the rows as they are stored and then dequantize them, so that the table is never widened whole."""
    table, scales, zeros, bits = node.x, node.input(2), node.optional(3), node.get("bits", 4)
    axes = (
        normalize_axis(node.get(name, usual), table.rank) for name, usual in (("gather_axis", 0), ("quantize_axis", 1))
    )
    require(table.rank == 2 and tuple(axes) == (0, 1), "it only takes the rows of a matrix, each in blocks")
    index = reshape(checked_index(node.input(1), table.shape[0]), (node.input(1).size,))

    def levels_in(x: Tensor) -> Tensor:
        if x.dtype != UINT8:
            return _decoded(x, widened(scales.dtype), index)
        return cast(unpacked(x.apply("Gather", index, axis=0), index.size, bits), widened(scales.dtype))

    levels = levels_in(table)
    spread = partial(_repeated, axis=1, times=node.get("block_size", 128), extent=levels.shape[1])
    middle = 2 ** (bits - 1) if table.dtype == UINT8 else 0
    levels = levels - (spread(take(levels_in(zeros), {1: range(scales.shape[1])})) if zeros else middle)
    rows = cast(levels * spread(widen(scales.apply("Gather", index, axis=0))), scales.dtype)
    return reshape(rows, (*node.input(1).shape, rows.shape[1]))


def integer_sums(node: OnnxNode, left: Tensor, right: Tensor, zeros: tuple[Tensor | None, Tensor | None]) -> Tensor:
    """Return the integer matrix product or convolution in float64, which holds every such sum exactly."""
    is_convolution = "Conv" in node.proto.op_type
    left, right = cast(left, FLOAT64), cast(right, FLOAT64)
    if zeros[0]:
        left = left - _per_row(cast(zeros[0], FLOAT64))
    if zeros[1]:
        right = right - cast(along(zeros[1], 0, right.rank) if is_convolution else zeros[1], FLOAT64)
    if is_convolution:
        return left.apply("Conv", right, sliding=sliding_of(node, right.shape[2:])[0], group=node["group"])
    return left.apply("MatMul", right)


def _per_row(factors: Tensor) -> Tensor:
    return unsqueeze(factors, 1) if factors.rank == 1 and factors.size > 1 else factors


@converts("MatMulInteger", "ConvInteger")
def integer_product(node: OnnxNode) -> Tensor:
    return cast(cast(integer_sums(node, node.x, node.input(1), (node.optional(2), node.optional(3))), INT64), INT32)


@converts("QLinearMatMul", "QLinearConv")
def requantized_product(node: OnnxNode) -> Tensor:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = map(node.input, range(8))
    y = integer_sums(node, left, right, (left_zero, right_zero))
    if node.proto.op_type == "QLinearConv":
        right_scale = along(right_scale, 1, y.rank)
        y = y + along(cast(node.input(8), FLOAT64), 1, y.rank) if node.optional(8) else y
    factor = widen(_per_row(left_scale)) * widen(right_scale) / widen(_per_row(scale))
    return to_levels(y * cast(factor, FLOAT64), _per_row(zero), zero.dtype)
