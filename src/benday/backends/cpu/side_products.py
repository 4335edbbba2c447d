"""The shallow products that share a kernel with a deeper one, as a LoRA adapter's shares its layer's.

By itself, such a product is little more than a pass over its result. Here each strip of it is made just before the
epilogue reads it, and never leaves the cache.
"""

from collections.abc import Callable, Sequence

from benday.backends.codegen.syntax import ZERO, Address, Call, Expression, Statement, load
from benday.backends.codegen.writer import Loop, Position, Writer, join_axes, volume
from benday.backends.cpu.cores import packed_left_size, packed_right_size, summed_type
from benday.backends.cpu.grouped import RowGroups
from benday.ir.access import Access
from benday.ir.nodes import Contraction
from benday.ir.types import DType

#: Returns the core's table for an operand, given the loops across it and along its depth.
Describe = Callable[[Access, Sequence[Loop], Sequence[Loop]], Address]


def depth_loops(product: Contraction) -> list[Loop]:
    """Return the loops that a product sums over, in the order in which its left operand lies."""
    left, right = product.reads[:2]
    axes = sorted(range(len(product.write.shape), len(left.shape)), key=lambda axis: -abs(left.strides[axis]))
    return join_axes(left.shape, axes, [left, right])


class SideProduct:
    """Writes the calls for one such product. It has the rows and columns of its kernel, and one block of depth."""

    def __init__(
        self, writer: Writer, node: Contraction, rows: Sequence[Loop], columns: Loop, groups: RowGroups | None
    ) -> None:
        self.writer, self.node, self.rows, self.columns, self.groups = writer, node, rows, columns, groups
        self.depth = depth_loops(node)
        self.left, self.right = sorted(node.reads[:2], key=lambda operand: bool(columns.strides[operand]))

    def prepare(
        self,
        body: list[Statement],
        position: Position,
        columns: tuple[Expression, Expression],
        tile_shape: tuple[int, int],
        core: DType,
        describe: Describe,
    ) -> None:
        """Pack the right operand for a task's columns, which are given by the first and their number."""
        writer, depth, (strip_rows, column_block) = self.writer, volume(self.depth), tile_shape
        self._core, self._count = core, columns[1]
        self._deep, self._stride = writer.argument(depth), writer.argument(column_block)
        self._packed_right, self._packed_left = (
            Address(writer.scratch(summed_type(core), size), ZERO)
            for size in (packed_right_size(core, column_block, depth), packed_left_size(core, strip_rows, depth))
        )
        self._tile = writer.scratch(summed_type(core), strip_rows * column_block)
        left = Address(writer.operand(self.left), writer.offset(self.left, position))
        self._left = left, describe(self.left, self.rows, self.depth)
        start = writer.offset(self.right, {**position, self.columns: columns[0]})
        right = Address(writer.operand(self.right), start + (self.groups.start_in(self.right) if self.groups else ZERO))
        layout = describe(self.right, [self.columns], self.depth)
        body.append(Call("pack", core, [right, layout, self._count, ZERO, self._deep, self._packed_right]))

    def multiply(self, body: list[Statement], first_row: Expression, rows: Expression) -> None:
        """Fill the tile with one strip of the result."""
        packed = self._packed_left, self._packed_right, ZERO, ZERO, self._deep
        result = Address(self._tile, ZERO), self._count, self._stride, ZERO
        body.append(Call("multiply", self._core, [*self._left, first_row, rows, ZERO, self._deep, *packed, *result]))

    def element(self, row: Expression, column: Expression) -> Expression:
        """Return an element of the strip."""
        return load(self._tile, row * self._stride + column)
