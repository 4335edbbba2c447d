"""The loop nest of a quantized product whose activations are rounded to int8, around native/int8_dots.h.

A task rounds a block of rows once, into its scratch memory, and then takes a run of the matrix's columns a few at a
time. Each result has the same sums however many rows and threads there are.
"""

from collections.abc import Sequence

from benday.backends.codegen.syntax import TASK, ZERO, Address, Expression, For, Procedure, Statement
from benday.backends.codegen.writer import Loop, Writer, volume
from benday.backends.cpu.headers import INT8_BLOCK_PRODUCT, INT8_GGUF_PRODUCT, call_of
from benday.backends.cpu.product import LOW_PRECISION_FORMATS, ProductNest
from benday.backends.cpu.tuning import Tuning
from benday.base.sizes import ceil_divide, even_block, round_up
from benday.ir.access import Access
from benday.ir.nodes import BlockProduct, GgufProduct, NBitsProduct, Node
from benday.ir.types import FLOAT32, UINT8
from benday.ops.layers.quantized import ROUNDED_GROUP

GROUP_BYTES = 48  # of a `struct rounded_group`
MOST_LANES = 16  # of any target
#: Each group of weights is unpacked once for so many rows. The columns are a whole number of any target's panels.
MOST_ROWS, COLUMNS = 64, 32
#: More tasks even out the threads' speeds, and each rounds its rows again. That costs about as much as 32 columns do.
MOST_TASKS_PER_THREAD, FEWEST_TASKS_PER_THREAD = 16, 2
COLUMNS_PER_TASK = 512


def rounds_activations(nodes: Sequence[Node]) -> bool:
    """Return whether the nodes have a product that `Int8Nest` builds. It needs contiguous rows of float32."""
    return any(
        isinstance(node, BlockProduct)
        and node.rounds_activations
        and node.reads[0].value.dtype == FLOAT32
        and node.reads[0].strides[-1] == 1
        for node in nodes
    )


class Int8Nest(ProductNest):
    """Builds the kernel of such a product and its epilogue."""

    def __init__(self, writer: Writer, nodes: Sequence[Node], stored: Sequence[Access], tuning: Tuning) -> None:
        super().__init__(writer, nodes, stored, tuning)
        self.threads, self.length = tuning.threads, volume(self.depth)

    def _column_tasks(self, units: int, row_blocks: int) -> int:
        """Return into how many tasks to split the `units` runs of columns."""
        if self.threads == 1:
            return 1
        per_thread = row_blocks * units * COLUMNS // (COLUMNS_PER_TASK * self.threads)
        per_thread = min(max(per_thread, FEWEST_TASKS_PER_THREAD), MOST_TASKS_PER_THREAD)
        return min(units, ceil_divide(per_thread * self.threads, row_blocks))

    def _multiplying(self, piece: Sequence[Expression]) -> Statement:
        """Return the call that multiplies.

        `piece` is whether it is the task's first, its columns, the rounded rows and the tile.
        """
        writer, product = self.writer, self.product
        tables: list[Expression] = [Address(writer.operand(table), ZERO) for table in product.tables]
        if isinstance(product, GgufProduct):
            encoding = product.encoding
            layout = map(writer.argument, (encoding.row_bytes(self.length), encoding.interleaved_head_size))
            return call_of(INT8_GGUF_PRODUCT + encoding.block_type.lower(), [*tables, *layout, *piece])
        assert isinstance(product, NBitsProduct)
        blocks, scales = ceil_divide(self.length, product.block), product.reads[3]
        scale_format = LOW_PRECISION_FORMATS.get(scales.value.dtype, 0)
        shift = product.block.bit_length() - 1
        matrix = writer.table([scales.shape[-1] // blocks, self.length, shift, blocks, scale_format])
        transposed_tables = writer.scratch(UINT8, MOST_LANES * (round_up(4 * blocks, 16) + round_up(blocks, 16)))
        zeros = tables[2] if len(tables) > 2 else ZERO
        function = f"{INT8_BLOCK_PRODUCT}{product.bits}_{ceil_divide(ROUNDED_GROUP, product.block)}"
        return call_of(function, [*tables[:2], zeros, matrix, Address(transposed_tables, ZERO), *piece])

    def build(self) -> Procedure:
        writer, groups = self.writer, self.length // ROUNDED_GROUP
        row_block = even_block(self.most_rows, MOST_ROWS)
        row_tasks, runs = self._row_tasks(row_block), Loop(ceil_divide(self.columns.extent, COLUMNS), {})
        units = volume(self.batch) * runs.extent
        # Of a mixture's groups, no more can have work than there are rows.
        units_per_task = ceil_divide(units, self._column_tasks(units, min(row_tasks.extent, volume(self.rows))))
        spans = Loop(ceil_divide(units, units_per_task), {})
        writer.tasks = row_tasks.extent * spans.extent
        rounded = writer.scratch(UINT8, row_block * groups * GROUP_BYTES)
        tile = writer.scratch(FLOAT32, row_block * COLUMNS)

        top: list[Statement] = []
        task = writer.unravel(top, TASK, [spans, row_tasks])
        span, (of_rows, first_row, end_row) = task[spans], self._open_rows(top, task, row_tasks, row_block)
        height = writer.let(of_rows, end_row - first_row)

        row, per_row = writer.counter(), list[Statement]()
        of_rows.append(For(row, 0, height, per_row))
        start = writer.offset(self.left, writer.unravel(per_row, first_row + row, self.rows))
        evens_first = int(isinstance(self.product, NBitsProduct) and self.product.bits == 4)
        source, target = Address(writer.operand(self.left), start), Address(rounded, row * GROUP_BYTES)
        per_row.append(call_of("round_row_to_int8", [source, writer.argument(groups), evens_first, target, height]))

        unit, step, body = writer.counter(), writer.argument(units_per_task), list[Statement]()
        of_rows.append(For(unit, span * step, (span * step + step).at_most(writer.argument(units)), body))
        position = writer.unravel(body, unit, [*self.batch, runs])
        first, columns = writer.block_of(body, position.pop(runs), self.columns.extent, COLUMNS)
        # Fusion may have cut the matrix's columns into groups, and the loops count from the start of theirs.
        in_matrix = first + (self.groups.start_in(self.right, self.length) if self.groups else ZERO)
        for loop, counter in position.items():
            in_matrix += counter * writer.argument(loop.strides[self.right] // self.length)
        piece = [unit.equals(span * step), in_matrix, columns, Address(rounded, ZERO), height]
        body.append(self._multiplying([*piece, Address(tile, ZERO), writer.argument(COLUMNS)]))

        row, per_row = writer.counter(), list[Statement]()
        body.append(For(row, 0, height, per_row))
        position |= writer.unravel(per_row, first_row + row, self.rows)
        self._epilogue(per_row, position, first, columns, tile, row * COLUMNS)
        return writer.finish(top)
