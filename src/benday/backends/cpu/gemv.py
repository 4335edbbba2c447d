"""The loop nest of a product with a few rows, as each token of generation has, around native/thin.h.

It rounds differently from the packed core, so only a target with `has_gemv` takes it.
"""

from benday.backends.codegen.syntax import ZERO, Address, Call, Expression, For, Procedure, Statement
from benday.backends.codegen.writer import Loop, volume
from benday.backends.cpu.product import TILE_COLUMNS, ProductNest
from benday.base.sizes import ceil_divide, even_block
from benday.ir.types import FLOAT32

MOST_ROWS = 32
#: Columns for a task. Where a step of depth is contiguous, longer runs of it stream better.
DOT_BLOCK, WIDEST_RUN = 96, 1024
DECODED_BLOCK = 16  # so few, once decoded, are still in the nearest caches


class GemvNest(ProductNest):
    """Builds a product with a few rows as a GEMV, and any other product as `ProductNest` does."""

    def _choose_columns(self, of_left: list[Loop], of_right: list[Loop]) -> Loop | None:
        left, right = self.product.reads[:2]
        sides = [(left, of_left, right, of_right), (right, of_right, left, of_left)]
        # Activations are on the left. They stay the rows even of a narrow adapter, so that no sum depends on the batch.
        keeps_sides = self.is_decoded or self.groups or (of_right and volume(of_left) <= MOST_ROWS)
        few, rows, matrix, columns = sides[0 if keeps_sides else 1]
        has_dots = len(self.depth) == 1 and self.depth[0].strides[matrix] == 1
        readable = [loop for loop in columns if has_dots or loop.strides[matrix] == 1]
        self.is_gemv = (
            self.dtype == few.value.dtype == FLOAT32
            and self._most_rows(rows) <= MOST_ROWS
            and not self.has_grouped_depth
            and len(self.depth) == 1
            and self.depth[0].strides[few] == 1
            and bool(readable)
            and (has_dots or not self.is_decoded)
        )
        return max(readable, key=lambda loop: loop.extent) if self.is_gemv else None

    def _choose_blocks(self, threads: int) -> None:
        super()._choose_blocks(threads)
        if self.is_gemv:
            extent, has_dots = self.columns.extent, self.depth[0].strides[self.right] == 1
            run = min(WIDEST_RUN, max(DOT_BLOCK, ceil_divide(extent, threads)))
            self.column_block = even_block(extent, DOT_BLOCK if has_dots else run, TILE_COLUMNS)
            if self.is_decoded:
                self.column_block, self.depth_block = DECODED_BLOCK, volume(self.depth)

    def build(self) -> Procedure:
        if not self.is_gemv:
            return super().build()
        writer, rows, block = self.writer, self.most_rows, self.column_block
        tile, blocks = writer.scratch(self.dtype, rows * block), Loop(ceil_divide(self.columns.extent, block), {})
        loops = [*self.batch, self.groups.loop, blocks] if self.groups else [*self.batch, blocks]
        top: list[Statement] = []
        body, unit = writer.share(top, volume(loops), rows * block * volume(self.depth))
        position = writer.unravel(body, unit, loops)
        first, columns = writer.block_of(body, position.pop(blocks), self.columns.extent, block)
        first_row: Expression = ZERO
        height, stride = writer.argument(rows), writer.argument(block)
        start = writer.offset(self.left, {loop: position[loop] for loop in self.batch})
        if self.groups:
            body, first_row, end_row = self.groups.open(body, position, rows)
            height = writer.let(body, end_row - first_row)
            start += writer.offset(self.left, writer.unravel(body, first_row, self.rows))
        left = Address(writer.operand(self.left), start)
        right = self._right(body, position, (first, columns), (ZERO, writer.argument(volume(self.depth))))
        operands = [left, self._describe(self.left, self.rows), height, *right]
        body.append(Call("multiply_gemv", self.dtype, [*operands, columns, Address(tile, ZERO), stride]))
        row = writer.counter()
        per_row: list[Statement] = []
        body.append(For(row, 0, height, per_row))
        position |= writer.unravel(per_row, first_row + row, self.rows)
        self._epilogue(per_row, position, first, columns, tile, row * stride)
        return writer.finish(top)
