"""Convolution and pooling, in any number of dimensions."""

import math
from collections.abc import Sequence
from functools import reduce as fold

import numpy as np

from benday.ir.graph import Tensor
from benday.ir.types import INT64, Shape, require
from benday.onnx_io.node import Node, converts
from benday.ops.compose import along, arange, cast, iota, reduce
from benday.ops.windows import Sliding


def per_axis(node: Node, name: str, rank: int, default: int) -> Shape:
    values = tuple(node.get(name) or [default] * rank)
    require(len(values) == rank and min(values) >= default, f"{name} is {list(values)}, for {rank} spatial axes")
    return values


def sliding_of(node: Node, kernel: Sequence[int]) -> tuple[Sliding, Shape]:
    """The node's windows, and the padding after each axis."""
    space, rank = node.x.shape[2:], len(kernel)
    require(rank and len(space) == rank and min(kernel) > 0, f"a kernel of shape {list(kernel)} does not fit its input")
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    pads, automatic = per_axis(node, "pads", 2 * rank, 0), node["auto_pad"] or "NOTSET"
    require(automatic in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad is {automatic!r}")
    positions, befores, afters = [], [], []
    for axis, (extent, stride) in enumerate(zip(space, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis::rank] if automatic == "NOTSET" else (0, 0)
        if automatic.startswith("SAME"):
            missing = max(0, (-(-extent // stride) - 1) * stride + span - extent)
            before = missing // 2 if automatic == "SAME_UPPER" else missing - missing // 2
            after = missing - before
        room = extent + before + after - span
        count = room // stride + 1
        # A window may overhang the end, but not begin in the padding.
        if node.get("ceil_mode") and automatic == "NOTSET":
            count = -(-room // stride) + 1
            count -= (count - 1) * stride >= extent + before
        require(count > 0, f"its window spans {span} elements, but axis {axis + 2} has {extent + before + after}")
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
def convolution(node: Node) -> Tensor:
    weights = node.input(1)
    sliding, _ = sliding_of(node, weights.shape[2:])
    return with_bias(node.x.apply("Conv", weights, sliding=sliding, group=node["group"]), node.optional(2))


@converts("MaxPool")
def max_pool(node: Node) -> list[Tensor]:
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
        index = index + place * math.prod(sliding.space[:axis] if node["storage_order"] else sliding.space[axis + 1 :])
    return [y, index]


@converts("AveragePool")
def average_pool(node: Node) -> Tensor:
    sliding, afters = sliding_of(node, node["kernel_shape"])
    counts = []
    for axis, (extent, before, after) in enumerate(zip(sliding.space, sliding.before, afters, strict=True)):
        starts = np.arange(sliding.positions[axis]) * sliding.strides[axis] - before
        taps = starts[:, None] + np.arange(sliding.kernel[axis]) * sliding.dilations[axis]
        low, high = (-before, extent + after) if node["count_include_pad"] else (0, extent)
        count = ((taps >= low) & (taps < high)).sum(axis=1)
        count = count[:1] if np.all(count == count[0]) else count
        counts.append(along(node.graph.constant(count, node.x.dtype), axis, sliding.rank))
    return node.x.apply("SumPool", sliding=sliding) / fold(Tensor.__mul__, counts)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node) -> Tensor:
    reduction = "ReduceMax" if node.proto.op_type == "GlobalMaxPool" else "ReduceMean"
    return reduce(reduction, node.x, range(2, node.x.rank))
