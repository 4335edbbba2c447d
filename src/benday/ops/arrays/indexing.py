"""Reads at positions that come from data."""

from collections.abc import Sequence

import numpy as np

from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Gradients, Magnitude, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import GatherNode, Node
from benday.ir.traversal import weight_of
from benday.ir.types import Array, Shape, Type
from benday.ops.base import Primitive
from benday.ops.compose import zeros_like


def gathered_shape(table: Tensor, index: Tensor, axis: int) -> Shape:
    return (*table.shape[:axis], *index.shape, *table.shape[axis + 1 :])


def spread(table: Access, index: Access, axis: int, shape: Shape) -> tuple[Access, Access]:
    """Return the table and the index as accesses over the gathered `shape`. The table's indexed axis comes last."""
    rank, after = len(index.shape), range(axis + 1, len(table.shape))
    table_axes = [*range(axis), *[None] * rank, *after, axis]
    index_axes = [*[None] * axis, *range(rank), *[None] * len(after)]
    return table.arrange((*shape, table.shape[axis]), table_axes), index.arrange(shape, index_axes)


@register
class Gather(Primitive):
    """ONNX's Gather, with int64 indices that are known to be in range."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(gathered_shape(inputs[0], inputs[1], attributes["axis"]), inputs[0].dtype)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [np.take(arrays[0], arrays[1], op.attributes["axis"])]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        table, index = op.inputs
        return [zeros_like(table).apply("ScatterAdd", index, backward.gradient, axis=op.attributes["axis"])]

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        """Follow the table's order in memory unless axis 0 is gathered, so that a resized picture keeps its layout."""
        axis, rank = op.attributes["axis"], op.inputs[1].rank
        spans = [range(a, a + rank) if a == axis else [a + (rank - 1) * (a > axis)] for a in reads[0].order]
        return [output_axis for span in spans for output_axis in span] if axis else super().order(op, reads, output)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [GatherNode(op, list(spread(reads[0], reads[1], op.attributes["axis"], op.output.shape)), list(writes))]

    def magnitude_of(self, op: Op) -> Magnitude:
        return "moderate" if weight_of(op.inputs[0]) else "following"

    def returns_operand(self, op: Op, position: int) -> bool:
        index = op.inputs[1].value
        return position == 0 and index is not None and np.array_equal(index, np.arange(index.size))
