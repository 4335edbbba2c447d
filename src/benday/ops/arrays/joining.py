"""Ops that build a tensor from parts. Each part is a `Move`, which costs nothing if the part is made in place."""

from collections.abc import Mapping, Sequence

import numpy as np

from benday.ir.access import Access
from benday.ir.definition import LARGEST_MODERATE, Attributes, Backward, Definition, Gradients, Magnitude, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import COPY, Move, Node
from benday.ir.types import Array, Type, require
from benday.ops.arrays.views import as_slices, restrict
from benday.ops.base import Primitive, common_dtype, follow_layout
from benday.ops.compose import as_ranges, full, split


@register
class Assemble(Primitive):
    """Input i fills `regions[i]`, a range per axis. The regions cover `shape` and do not overlap."""

    holds_operands = True

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        for tensor, region in zip(inputs, attributes["regions"], strict=True):
            require(tensor.shape == tuple(map(len, region)), f"{tensor!r} does not fit {region}")
        result = Type(attributes["shape"], common_dtype(inputs))
        require(sum(tensor.size for tensor in inputs) == np.prod(result.shape), "its parts do not cover it")
        return [result]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        result = np.empty(*op.output.type)
        for array, region in zip(arrays, op.attributes["regions"], strict=True):
            result[as_slices(region)] = array
        return [result]

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return op.attributes.get("order") or follow_layout(op.output.rank, reads)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        parts = zip(reads, op.attributes["regions"], strict=True)
        return [Move(op, [read], [restrict(writes[0], region)], COPY) for read, region in parts if read.size]


@register
class Concat(Definition):
    """Joins its operands along `axis`."""

    holds_operands = True
    magnitude = "passed on"
    overwritable = (0,)

    def variants_of(self, op: Op) -> Mapping[int, str]:
        return dict.fromkeys(range(len(op.inputs)), f"{op.type}Inplace")

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        axis, shapes = attributes["axis"], [tensor.shape for tensor in inputs]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            require(False, f"shapes {', '.join(str(list(shape)) for shape in shapes)} differ off axis {axis}")
        joined = sum(shape[axis] for shape in shapes)
        return [Type((*shapes[0][:axis], joined, *shapes[0][axis + 1 :]), common_dtype(inputs))]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [np.concatenate(arrays, op.attributes["axis"])]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        axis = op.attributes["axis"]
        return split(backward.gradient, axis, [tensor.shape[axis] for tensor in op.inputs])

    def decompose(self, op: Op) -> Sequence[Tensor]:
        axis, shape, start, regions = op.attributes["axis"], op.output.shape, 0, []
        for tensor in op.inputs:
            regions.append(as_ranges(shape, {axis: range(start, start + tensor.shape[axis])}))
            start += tensor.shape[axis]
        return [op.graph.emit("Assemble", *op.inputs, shape=shape, regions=tuple(regions))]

    def returns_operand(self, op: Op, position: int) -> bool:
        return True


@register
class Pad(Definition):
    """Places the input at `ranges` of a tensor of `shape`, with `value` around it and between its steps."""

    holds_operands = True
    overwritable = (0,)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(attributes["shape"], inputs[0].dtype)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        result = np.full(op.output.shape, op.attributes["value"], op.output.dtype)
        result[as_slices(op.attributes["ranges"])] = arrays[0]
        return [result]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [backward.gradient.apply("Slice", ranges=op.attributes["ranges"])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x, shape, ranges, value = op.inputs[0], op.output.shape, op.attributes["ranges"], op.attributes["value"]
        if not x.size:
            return [full(op.graph, shape, value, x.dtype)]
        gaps = [
            (*ranges[:axis], gap, *map(range, shape[axis + 1 :]))
            for axis, extent in enumerate(shape)
            for gap in _complement(ranges[axis], extent)
        ]
        fills = [full(op.graph, tuple(map(len, gap)), value, x.dtype) for gap in gaps]
        return [op.graph.emit("Assemble", x, *fills, shape=shape, regions=(ranges, *gaps))]

    def returns_operand(self, op: Op, position: int) -> bool:
        return bool(op.attributes["ranges"] == tuple(map(range, op.output.shape)))

    def magnitude_of(self, op: Op) -> Magnitude:
        return "passed on" if abs(op.attributes["value"]) <= LARGEST_MODERATE else "any"


def _complement(kept: range, extent: int) -> list[range]:
    """Return the positions below `extent` that are not in `kept`, as few ranges."""
    first, last, step = min(kept[0], kept[-1]), max(kept[0], kept[-1]), abs(kept.step)
    if step <= len(kept):
        between = [range(first + shift, last, step) for shift in range(1, step)]
    else:
        between = [range(start + 1, start + step) for start in range(first, last, step)]
    return [gap for gap in (range(first), *between, range(last + 1, extent)) if gap]
