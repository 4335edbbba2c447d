"""Constants, and ops that rearrange a tensor."""

import math

import numpy as np

from benday.base.sizes import ceil_divide
from benday.formats.onnx.limits import check_constant
from benday.importer.node import OnnxNode, converts, supported_dtype
from benday.ir.graph import Tensor
from benday.ir.types import (
    BOOL,
    FLOAT32,
    INT64,
    RuleError,
    broadcast_shapes,
    is_float,
    normalize_axis,
    require,
    widened,
)
from benday.ops.compose import arange, cast, expand, full, iota, pad, pick, reshape, split, take, where


@converts("Constant")
def constant(node: OnnxNode) -> Tensor:
    forms = {"value": None, "value_float": FLOAT32, "value_floats": FLOAT32, "value_int": INT64, "value_ints": INT64}
    for name, dtype in forms.items():
        if name in node.attributes:
            return node.graph.constant(node[name], dtype)
    raise RuleError("strings and sparse tensors are not supported")


def extents(node: OnnxNode, position: int) -> tuple[int, ...]:
    array = node.static(position)
    require(not is_float(array.dtype), f"its input {position} must hold integers")
    return tuple(array.reshape(-1).tolist())


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Tensor:
    value = np.asarray(node.get("value", np.zeros((), FLOAT32)))
    require(value.size == 1, "its value must have one element")
    return expand(node.graph.constant(value.reshape(())), extents(node, 0))


@converts("Range")
def number_range(node: OnnxNode) -> Tensor:
    start, limit, delta = (node.static(position).item() for position in range(3))
    require(
        delta != 0 and math.isfinite((limit - start) / delta), f"it cannot count from {start} to {limit} by {delta}"
    )
    dtype = widened(node.x.dtype)
    count = math.ceil((limit - start) / delta) if is_float(dtype) else -((start - limit) // delta)
    return cast(arange(node.graph, max(0, count), dtype) * delta + start, node.x.dtype)


@converts("Shape")
def shape(node: OnnxNode) -> Tensor:
    return node.graph.constant(node.x.shape[node.get("start") : node.get("end")], INT64)


@converts("Size")
def size(node: OnnxNode) -> Tensor:
    return node.graph.constant(node.x.size, INT64)


@converts("Reshape")
def reshape_to(node: OnnxNode) -> Tensor:
    x, wanted = node.x, list(node.get("shape") or extents(node, 1))
    for axis, extent in enumerate(wanted):
        if extent == 0 and not node.get("allowzero"):
            require(axis < x.rank, f"shape {wanted} copies an axis that its input lacks")
            wanted[axis] = x.shape[axis]
    if wanted.count(-1) == 1:
        size, rest = x.size, -math.prod(wanted)
        if not size and not rest:  # a rank's batch may have no rows, and then the other axes decide
            size, rest = math.prod(filter(None, x.shape)), -math.prod(filter(None, wanted))
        require(rest > 0 and size % rest == 0, f"shape {list(x.shape)} cannot be reshaped to {wanted}")
        wanted[wanted.index(-1)] = size // rest
    return x.apply("Reshape", shape=tuple(wanted))


@converts("Flatten")
def flatten(node: OnnxNode) -> Tensor:
    x, axis = node.x, node["axis"]
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return x.apply("Reshape", shape=(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(node: OnnxNode) -> Tensor:
    x = node.x
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    axes = {normalize_axis(axis, x.rank) for axis in node.setting("axes", 1, ones)}
    require(axes <= set(ones), f"not all of axes {sorted(axes)} have length one")
    return x.apply("Reshape", shape=tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes))


@converts("Unsqueeze")
def unsqueeze(node: OnnxNode) -> Tensor:
    given, result = node.setting("axes", 1, []), list(node.x.shape)
    axes = {normalize_axis(axis, node.x.rank + len(given)) for axis in given}
    require(len(axes) == len(given), f"axes {given} repeat")
    for axis in sorted(axes):
        result.insert(axis, 1)
    return node.x.apply("Reshape", shape=tuple(result))


@converts("Transpose")
def transpose(node: OnnxNode) -> Tensor:
    return node.x.apply("Transpose", perm=tuple(node.get("perm", reversed(range(node.x.rank)))))


@converts("Expand")
def expand_to(node: OnnxNode) -> Tensor:
    return node.x.apply("Expand", shape=broadcast_shapes(node.x.shape, extents(node, 1)))


@converts("Tile")
def tile(node: OnnxNode) -> Tensor:
    x = node.x
    if node.opset < 6:  # a count and an axis
        count, chosen = (int(node.static(position).item()) for position in (1, 2))
        repeats = tuple(count if axis == normalize_axis(chosen, x.rank) else 1 for axis in range(x.rank))
    else:
        repeats = extents(node, 1)
    require(len(repeats) == x.rank, f"it has {len(repeats)} repeats for {x.rank} axes")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshape(x, (length for extent in x.shape for length in (1, extent)))
    return reshape(expand(spaced, (length for pair in pairs for length in pair)), map(math.prod, pairs))


@converts("Concat")
def concat(node: OnnxNode) -> Tensor:
    return node.graph.emit("Concat", *node.operands, axis=node.axis())


@converts("Split")
def split_into(node: OnnxNode) -> list[Tensor]:
    axis, count = node.axis(), len(node.proto.output)
    extent = node.x.shape[axis]
    part_size = ceil_divide(extent, count)
    sizes = node.setting("split", 1) or [max(0, min(part_size, extent - part * part_size)) for part in range(count)]
    require(sum(sizes) == extent and min(sizes) >= 0, f"sizes {sizes} do not add up to {extent}")
    return split(node.x, axis, sizes)


@converts("SplitToSequence")
def split_for_later(node: OnnxNode) -> Tensor:
    """Return a stand-in for the sequence, which only SequenceAt may read. PyTorch spells a split with those two."""
    x, axis = node.x, node.axis()
    sizes, extent = node.static(1) if node.optional(1) else np.array(1), x.shape[axis]
    require(sizes.min(initial=0) >= 0 and (sizes.sum() == extent if sizes.ndim else sizes), f"its sizes are {sizes}")
    check_constant(extent)
    ends = np.cumsum(sizes) if sizes.ndim else np.minimum(np.arange(0, extent, int(sizes)) + sizes, extent)

    def part(position: int) -> Tensor:
        position = normalize_axis(position, len(ends))
        chosen = take(x, {axis: range(ends[position - 1] if position else 0, ends[position])})
        return chosen if node.optional(1) or node["keepdims"] else pick(chosen, axis, 0)

    stand_in = node.graph.constant(False)
    node.importer.splits[stand_in] = part
    return stand_in


@converts("SequenceAt")
def part_of_split(node: OnnxNode) -> Tensor:
    return node.importer.splits[node.x](int(node.static(1).item()))


@converts("Slice")
def slice_of(node: OnnxNode) -> Tensor:
    x, starts, ends = node.x, node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4, [1] * len(starts))
    require(len(starts) == len(ends) == len(axes) == len(steps), "its starts, ends, axes and steps differ in length")
    require(all(steps), "a step is zero")
    ranges = [range(extent) for extent in x.shape]
    for given, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = normalize_axis(given, x.rank)
        # Going backwards, ONNX clamps a start before the beginning to the first element, where Python takes nothing.
        ranges[axis] = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
    return x.apply("Slice", ranges=tuple(ranges))


@converts("Pad")
def pad_around(node: OnnxNode) -> Tensor:
    x, amounts, mode = node.x, node.setting("pads", 1, node.get("paddings", [])), node["mode"]
    axes = [normalize_axis(axis, x.rank) for axis in node.setting("axes", 3, range(x.rank))]
    require(len(amounts) == 2 * len(axes), f"it has {len(amounts)} pads for {len(axes)} axes")
    require(mode in ("constant", "edge", "reflect", "wrap"), f"its mode is {mode!r}")
    widths = {axis: (amounts[position], amounts[position + len(axes)]) for position, axis in enumerate(axes)}
    if mode == "constant":
        value = node.optional(2) or x.like(node.get("value", 0))
        require(value.size == 1, "its constant_value must have one element")
        if value.uniform_value is not None:
            return pad(x, widths, value.uniform_value)
        return where(pad(full(node.graph, x.shape, 1, BOOL), widths), pad(x, widths), reshape(value, ()))
    x = pad(x, {axis: (min(first, 0), min(last, 0)) for axis, (first, last) in widths.items()})
    for axis, (first, last) in widths.items():
        if max(first, last) > 0:
            require(x.shape[axis], f"axis {axis} is empty, so it has nothing to repeat")
            check_constant(x.shape[axis] + max(first, 0) + max(last, 0))
            sources = np.pad(np.arange(x.shape[axis]), (max(first, 0), max(last, 0)), mode)
            x = x.apply("Gather", node.graph.constant(sources, INT64), axis=axis)
    return x


def _above_diagonal(like: Tensor) -> Tensor:
    require(like.rank >= 2, "its input needs two axes")
    return iota(like.graph, like.shape, -1) - iota(like.graph, like.shape, -2)


@converts("Trilu")
def triangle(node: OnnxNode) -> Tensor:
    offset = reshape(node.input(1), ()) if node.optional(1) else 0
    return where(_above_diagonal(node.x).apply("GreaterOrEqual" if node["upper"] else "LessOrEqual", offset), node.x, 0)


@converts("EyeLike")
def eye(node: OnnxNode) -> Tensor:
    dtype = supported_dtype(node["dtype"]) if node.get("dtype") else node.x.dtype
    return cast(_above_diagonal(node.x).apply("Equal", node["k"]), dtype)


@converts("OptionalHasElement")
def is_given(node: OnnxNode) -> Tensor:
    return node.graph.constant(node.optional(0) is not None)


@converts("OptionalGetElement")
def given(node: OnnxNode) -> Tensor:
    return node.x
