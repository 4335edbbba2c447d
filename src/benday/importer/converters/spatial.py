"""Convolution and pooling, in any number of dimensions."""

import math
from collections.abc import Sequence

from benday.base.sizes import ceil_divide
from benday.formats.onnx.limits import check_constant
from benday.importer.converters.reductions import norm
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import INT64, Shape, require
from benday.ops.compose import along, arange, cast, full, iota, reduce, reshape, take, total, widen
from benday.ops.control_flow.checks import checked_index
from benday.ops.layers.pooling import average_pool, window_sums
from benday.ops.layers.windows import Sliding


def per_axis(node: OnnxNode, name: str, rank: int, default: int) -> Shape:
    values = tuple(node.get(name) or [default] * rank)
    require(len(values) == rank and min(values) >= default, f"{name} is {list(values)}, for {rank} spatial axes")
    return values


def sliding_of(node: OnnxNode, kernel: Sequence[int], space: Shape | None = None) -> tuple[Sliding, Shape]:
    """Return the node's windows, by default over its input, and the padding after each axis."""
    space, rank = space or node.x.shape[2:], len(kernel)
    require(rank and len(space) == rank and min(kernel) > 0, f"a kernel of shape {list(kernel)} does not fit its input")
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    pads, automatic = per_axis(node, "pads", 2 * rank, 0), node.get("auto_pad") or "NOTSET"
    require(automatic in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad is {automatic!r}")
    positions, befores, afters = [], [], []
    for axis, (extent, stride) in enumerate(zip(space, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis::rank] if automatic == "NOTSET" else (0, 0)
        if automatic.startswith("SAME"):
            missing = max(0, (ceil_divide(extent, stride) - 1) * stride + span - extent)
            before = missing // 2 if automatic == "SAME_UPPER" else missing - missing // 2
            after = missing - before
        slack = extent + before + after - span
        count = slack // stride + 1
        # A window may overhang the end, but not begin in the padding.
        if node.get("ceil_mode") and automatic == "NOTSET":
            count = ceil_divide(slack, stride) + 1
            count -= (count - 1) * stride >= extent + before
        require(count > 0, f"its window spans {span} elements, but axis {axis + 2} has {extent + before + after}")
        check_constant(max(count, span, stride))
        positions.append(count)
        befores.append(before)
        afters.append(after)
    return Sliding(space, tuple(positions), tuple(kernel), strides, dilations, tuple(befores)), tuple(afters)


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require(bias.shape == y.shape[1:2], f"its bias has shape {list(bias.shape)}, for {y.shape[1]} channels")
    return y + along(bias, 1, y.rank)


@converts("Conv")
def convolution(node: OnnxNode) -> Tensor:
    weights = node.input(1)
    sliding, _ = sliding_of(node, weights.shape[2:])
    return with_bias(node.x.apply("Conv", weights, sliding=sliding, group=node["group"]), node.optional(2))


def _unpooled(node: OnnxNode, kernel: Sequence[int], wanted: Sequence[int] | None) -> Sliding:
    """Return the windows that would make the node's input from its output, whose extents may be `wanted`."""
    positions, rank = node.x.shape[2:], len(kernel)
    require(rank and len(positions) == rank and min(kernel) > 0, f"a kernel of shape {list(kernel)} does not fit")
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    automatic = node.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads, extra = per_axis(node, "pads", 2 * rank, 0), per_axis(node, "output_padding", rank, 0)
    space, befores = [], []
    for axis, count in enumerate(positions):
        whole = strides[axis] * (count - 1) + extra[axis] + (kernel[axis] - 1) * dilations[axis] + 1
        before, after = (0, 0) if automatic == "VALID" else pads[axis::rank]
        extent = whole - before - after
        if wanted or automatic.startswith("SAME"):
            extent = wanted[axis - rank] if wanted else count * strides[axis]
            before = max(whole - extent + (automatic != "SAME_UPPER"), 0) // 2
        require(extent > 0 and count, f"its output would have {extent} elements along axis {axis + 2}")
        check_constant(max(extent, whole))
        space.append(extent)
        befores.append(before)
    return Sliding(tuple(space), positions, tuple(kernel), strides, dilations, tuple(befores))


@converts("ConvTranspose")
def transposed_convolution(node: OnnxNode) -> Tensor:
    sliding = _unpooled(node, node.input(1).shape[2:], node.get("output_shape"))
    y = node.x.apply("ConvTranspose", node.input(1), sliding=sliding, group=node["group"])
    return with_bias(y, node.optional(2))


@converts("MaxUnpool")
def unpool(node: OnnxNode) -> Tensor:
    """Convert a MaxUnpool. Its indices count in the whole output, as those of the MaxPool that had it as input do."""
    x, space = node.x, _unpooled(node, node["kernel_shape"], None).space
    shape = tuple(node.setting("output_shape", 2) or (*x.shape[:2], *space))
    zeros = full(node.graph, (math.prod(shape),), 0, x.dtype)
    return reshape(zeros.apply("ScatterSet", checked_index(node.input(1), zeros.size), x, axis=0), shape)


@converts("Col2Im")
def fold_columns(node: OnnxNode) -> Tensor:
    x, space, kernel = node.x, tuple(node.setting("", 1)), node.setting("", 2)
    sliding, afters = sliding_of(node, kernel, space)
    shape, padded = (
        (*kernel, *sliding.positions),
        [sum(extents) for extents in zip(sliding.before, space, afters, strict=True)],
    )
    places = node.graph.constant(0, INT64)
    for axis, extent in enumerate(padded):
        tap, window = (iota(node.graph, shape, base + axis) for base in (0, sliding.rank))
        places = places * extent + window * sliding.strides[axis] + tap * sliding.dilations[axis]
    leading = (x.shape[0], x.shape[1] // math.prod(kernel))
    zeros = full(node.graph, (*leading, math.prod(padded)), 0, x.dtype)
    image = reshape(zeros.apply("ScatterAdd", places, reshape(x, (*leading, *shape)), axis=2), (*leading, *padded))
    return take(image, {axis + 2: range(first, first + space[axis]) for axis, first in enumerate(sliding.before)})


@converts("MaxPool")
def max_pool(node: OnnxNode) -> list[Tensor]:
    x = node.x
    sliding, _ = sliding_of(node, node["kernel_shape"])
    y, chosen = node.graph.emit_all("MaxPool", [x], {"sliding": sliding})
    if not node.wants(1):
        return [y]
    index, taps = iota(node.graph, (*x.shape[:2], *[1] * sliding.rank)) * math.prod(sliding.space), cast(chosen, INT64)
    for axis in reversed(range(sliding.rank)):
        tap, taps = taps - taps / sliding.kernel[axis] * sliding.kernel[axis], taps / sliding.kernel[axis]
        window = along(arange(node.graph, sliding.positions[axis]), axis + 2, x.rank)
        place = window * sliding.strides[axis] + tap * sliding.dilations[axis] - sliding.before[axis]
        index = index + place * math.prod(
            sliding.space[:axis] if node.get("storage_order") else sliding.space[axis + 1 :]
        )
    return [y, index]


@converts("AveragePool")
def mean_pool(node: OnnxNode) -> Tensor:
    sliding, afters = sliding_of(node, node["kernel_shape"])
    check_constant(max(map(math.prod, zip(sliding.positions, sliding.kernel, strict=True))))
    return average_pool(node.x, sliding, afters, bool(node.get("count_include_pad")))


@converts("LpPool", "GlobalLpPool")
def norm_pool(node: OnnxNode) -> Tensor:
    def add_up(x: Tensor) -> Tensor:
        is_global = node.proto.op_type == "GlobalLpPool"
        return total(x, range(2, x.rank)) if is_global else window_sums(x, sliding_of(node, node["kernel_shape"])[0])

    return cast(norm(widen(node.x), node["p"], add_up), node.x.dtype)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode) -> Tensor:
    reduction = "ReduceMax" if node.proto.op_type == "GlobalMaxPool" else "ReduceMean"
    return reduce(reduction, node.x, range(2, node.x.rank))
