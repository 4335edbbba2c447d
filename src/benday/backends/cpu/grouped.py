"""What the kernel of a grouped product reads at run time: where each group's rows begin and end."""

from benday.backends.codegen.syntax import Expression, For, Statement
from benday.backends.codegen.writer import Loop, Position, Writer
from benday.ir.access import Access
from benday.ir.nodes import Contraction


def bounds_at(
    writer: Writer, body: list[Statement], offsets: Access, place: Expression
) -> tuple[Expression, Expression]:
    """Return the offset at a place and the next one, which are a group's first row and the end of its rows."""
    first = writer.let(body, writer.read(offsets, place))
    return first, writer.let(body, writer.read(offsets, place + writer.argument(offsets.strides[-1])))


class RowGroups:
    """The groups of a product whose rows are grouped. A task takes one group, and skips it if it has no rows."""

    #: The number of the group that the kernel is at, once it has been opened.
    number: Expression

    def __init__(self, writer: Writer, product: Contraction) -> None:
        self._writer, self._offsets = writer, product.reads[-1]
        self.loop = Loop(self._offsets.shape[-1] - 1, {})

    def open(
        self, body: list[Statement], position: Position, row_block: int
    ) -> tuple[list[Statement], Expression, Expression]:
        """Take the group out of `position`, and open a loop over blocks of its rows.

        Return the loop's body, and the first row and the end of the rows of a block.
        """
        writer, self.number = self._writer, position.pop(self.loop)
        first, end = bounds_at(writer, body, self._offsets, self.number * writer.argument(self._offsets.strides[-1]))
        row, step, inner = writer.counter(), writer.argument(row_block), list[Statement]()
        body.append(For(row, first, end, inner, step=step))
        return inner, row, writer.let(inner, (row + step).at_most(end))

    def start_in(self, right: Access, unit: int = 1) -> Expression:
        """Return where the group's matrix begins in a right operand, counted in runs of `unit` elements."""
        return self.number * self._writer.argument(right.strides[-1] // unit)
