"""A matrix that is packed for the matmul core once, before a loop whose iterations all multiply by it.

How its panels lie in memory is the back end's own affair. Only a loop's decomposition for a target makes these ops.
Both have the attributes `rows` (of the other operand), `columns` and `rounds`, from which a back end chooses the form.
"""

from collections.abc import Sequence

import numpy as np

from benday.base.sizes import ceil_divide
from benday.ir.access import Access, Value
from benday.ir.definition import Attributes, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import Node, PackedProduct, PackMatrix
from benday.ir.types import Array, Type, widened
from benday.ops.base import Primitive

#: The columns are a multiple of this. For so much of the depth, each column has room for PACKED_ROOM elements.
PACKED_RUN, PACKED_ROOM = 32, 34


@register
class PackPanels(Primitive):
    """Packs a matrix of [depth, columns]."""

    readable = ("memory",)
    can_fold = False

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        depth, columns = inputs[0].shape
        return [Type((ceil_divide(depth, PACKED_RUN) * PACKED_ROOM * columns,), widened(inputs[0].dtype))]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [np.resize(arrays[0], op.output.shape).astype(op.output.dtype)]

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [PackMatrix(op, list(reads), list(writes), op.attributes["rows"], op.attributes["rounds"])]


@register
class MatMulPanels(Primitive):
    """Maps (x, the result of `PackPanels`) to x times that matrix."""

    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((*inputs[0].shape[:-1], attributes["columns"]), inputs[0].dtype)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        x, panels = arrays
        return [x.astype(panels.dtype) @ np.resize(panels, (x.shape[-1], op.attributes["columns"]))]

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        (x, panels), domain = reads, op.output.shape
        shape, still = (*domain, x.shape[-1]), (0,) * (len(domain) - 1)
        left = x.arrange(shape, [*range(len(still)), None, len(still)])
        right = Access(Value("matrix", panels.value.dtype, "index"), shape, (*still, 1, domain[-1]))
        whole = Access(panels.value, (*domain, panels.size), (*still, 0, 1), panels.offset)
        return [PackedProduct(op, [left, right, whole], list(writes), op.attributes["rows"], op.attributes["rounds"])]

    def multiplies(self, op: Op) -> float:
        return op.output.size * op.inputs[0].shape[-1]
