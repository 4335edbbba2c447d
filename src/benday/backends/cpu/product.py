"""The loop nest of a matrix product and the maps that follow it, around the packed core.

The product's axes fall into rows (which only one operand walks), one axis of columns (which only the other walks),
depth (the summed axes) and batch (the rest). Rows and depth may each be several strided axes, which is all that a
convolution needs. A task owns a block of the result. It packs a block of the column operand, which stays in the
second-level cache, runs strips of rows against it, and applies the maps to each strip while that is still in cache.
"""

from collections.abc import Sequence

from benday.backends.codegen.syntax import (
    ZERO,
    Address,
    Apply,
    Call,
    Expression,
    For,
    Memory,
    Procedure,
    Statement,
    When,
    load,
)
from benday.backends.codegen.writer import (
    TASK_WORK,
    Loop,
    Point,
    Position,
    Writer,
    join_axes,
    memory_order,
    outside_accesses,
    volume,
    work_of,
)
from benday.base.sizes import ceil_divide, even_block, round_up
from benday.ir.access import Access
from benday.ir.nodes import COPY, Node, Product
from benday.ir.types import BFLOAT16, FLOAT16, widened

# Every target's register tile divides these two, so a plan does not depend on the target.
TILE_ROWS = 24
TILE_COLUMNS = 32
STRIP_ROWS = 48
DEPTH_BLOCK = 384
COLUMN_BLOCK = 192
WIDEST_BLOCK = 1024
NARROW_BLOCK = 64  # for a single strip of rows, which uses each packed column at once
ROW_BLOCK = 528
#: Multiply-adds in the core that take as long as one simple operation outside it.
MULTIPLIES_PER_WORK = 4
SHORT_TASK = 64 * TASK_WORK
NARROW_FORMATS = {FLOAT16: 1, BFLOAT16: 2}


class ProductNest:
    def __init__(self, writer: Writer, nodes: Sequence[Node], stored: Sequence[Access], threads: int) -> None:
        self.writer, self.nodes, self.stored = writer, nodes, stored
        self.product = next(node for node in nodes if isinstance(node, Product))
        self.dtype = widened(self.product.write.value.dtype)
        domain = self.product.write.shape
        accesses = outside_accesses(nodes, stored)
        order = memory_order(range(len(domain)), stored)
        left, right = self.product.reads

        def loops_of(left_moves: bool, right_moves: bool) -> list[Loop]:
            kind = (left_moves, right_moves)
            axes = [axis for axis in order if (bool(left.strides[axis]), bool(right.strides[axis])) == kind]
            return join_axes(domain, axes, accesses)

        def merit(loop: Loop) -> float:
            filled = loop.extent / round_up(loop.extent, 16)
            # A few columns of a deep product spare the larger operand its packing, if that can be read in place.
            other, across = (right, of_right) if loop in of_left else (left, of_left)
            are_few = loop.extent <= min(TILE_COLUMNS, volume(across) // 4) and volume(self.depth) > COLUMN_BLOCK
            if are_few and self.depth[-1].strides[other] == 1:
                return filled * 2.5
            return filled * (2 if abs(loop.strides[stored[0]]) == 1 else 1)

        depth_axes = sorted(range(len(domain), len(left.shape)), key=lambda axis: -abs(left.strides[axis]))
        self.depth = join_axes(left.shape, depth_axes, [left, right])
        of_left, of_right = loops_of(True, False), loops_of(False, True)
        self.columns = max([*of_right, *of_left] or [Loop(1, dict.fromkeys(accesses, 0))], key=merit)
        if self.columns in of_left:
            left, right, of_left, of_right = right, left, of_right, of_left
        self.left, self.right, self.rows, self.columns.is_vector = left, right, of_left, True
        others = [loop for loop in of_right if loop is not self.columns]
        self.batch = [*loops_of(True, True), *loops_of(False, False), *others]
        self._choose_blocks(threads)

    def _choose_blocks(self, threads: int) -> None:
        """Only the depth's blocks affect rounding, and they depend on the shape alone."""
        rows, columns, depth = volume(self.rows), self.columns.extent, volume(self.depth)
        self.depth_block = min(depth, even_block(depth, DEPTH_BLOCK, 8))
        # A shallow product takes longer rows, which its epilogue streams through faster.
        widest = (
            min(COLUMN_BLOCK * DEPTH_BLOCK // self.depth_block, WIDEST_BLOCK) if depth < COLUMN_BLOCK else COLUMN_BLOCK
        )
        self.column_block = even_block(columns, widest if rows > STRIP_ROWS else NARROW_BLOCK, TILE_COLUMNS)
        self.row_block = even_block(rows, ROW_BLOCK, TILE_ROWS)
        while self._needs_more_tasks(threads):
            if self.row_block > max(min(self.column_block, depth), TILE_ROWS):
                self.row_block = round_up(ceil_divide(rows, 2 * ceil_divide(rows, self.row_block)), TILE_ROWS // 2)
            elif self.column_block > TILE_COLUMNS:
                self.column_block = round_up(self.column_block // 2, TILE_COLUMNS)
            else:
                break

    def _needs_more_tasks(self, threads: int) -> bool:
        """Two for each thread even out their speeds. Short tasks would lose more than that in packing again."""
        is_even = self._units() == threads and self._work() < SHORT_TASK
        return threads > 1 and self._units() < 2 * threads and not is_even and self._work() > 4 * TASK_WORK

    def _units(self) -> int:
        row_blocks = ceil_divide(volume(self.rows), self.row_block)
        return volume(self.batch) * row_blocks * ceil_divide(self.columns.extent, self.column_block)

    def _work(self) -> int:
        area = min(self.row_block, volume(self.rows)) * min(self.column_block, self.columns.extent)
        return area * (volume(self.depth) // MULTIPLIES_PER_WORK + work_of(self.nodes))

    def _describe(self, access: Access, across: Sequence[Loop]) -> Address:
        """The table that tells the core how an operand is laid out (see kernel.h)."""
        groups = [[(loop.extent, loop.strides[access]) for loop in loops] or [(1, 0)] for loops in (across, self.depth)]
        table = [
            NARROW_FORMATS.get(access.value.dtype, 0),
            *map(len, groups),
            *(number for group in groups for pair in group for number in pair),
        ]
        return self.writer.table(table)

    def build(self) -> Procedure:
        writer = self.writer
        rows, depth = volume(self.rows), volume(self.depth)
        is_packed = abs(self.depth[-1].strides[self.left]) != 1  # longer strips then waste less of each cache line
        tiled_rows = round_up(self.row_block, TILE_ROWS)
        strip_rows = min(STRIP_ROWS * (2 if is_packed and depth >= COLUMN_BLOCK else 1), tiled_rows)
        one_pass = self.depth_block == depth
        packed_right = writer.scratch(self.dtype, self.depth_block * self.column_block)
        packed_left = writer.scratch(self.dtype, self.depth_block * strip_rows + TILE_COLUMNS)
        tile = writer.scratch(self.dtype, (strip_rows if one_pass else tiled_rows) * self.column_block)

        top: list[Statement] = []
        body, unit = writer.share(top, self._units(), self._work())
        row_blocks = Loop(ceil_divide(rows, self.row_block), {})
        column_blocks = Loop(ceil_divide(self.columns.extent, self.column_block), {})
        position = writer.unravel(body, unit, [*self.batch, row_blocks, column_blocks])
        row_block, strip_step, tile_stride = map(writer.argument, (self.row_block, strip_rows, self.column_block))
        whole_depth, depth_step = writer.argument(depth), writer.argument(self.depth_block)
        first_row = writer.let(body, position.pop(row_blocks) * row_block)
        end_row = writer.let(body, (first_row + row_block).at_most(writer.argument(rows)))
        first_column, columns = writer.block_of(
            body, position.pop(column_blocks), self.columns.extent, self.column_block
        )
        left = Address(writer.operand(self.left), writer.offset(self.left, position))
        right = Address(writer.operand(self.right), writer.offset(self.right, {**position, self.columns: first_column}))

        first_depth, strip = writer.counter(), writer.counter()
        per_depth: list[Statement] = []
        per_strip: list[Statement] = []
        finished: list[Statement] = []
        body.append(For(first_depth, 0, whole_depth, per_depth, step=depth_step))
        deep = writer.let(per_depth, (whole_depth - first_depth).at_most(depth_step))
        right_block = [right, self._describe(self.right, [self.columns]), columns, first_depth, deep]
        per_depth.append(Call("pack", self.dtype, [*right_block, Address(packed_right, ZERO)]))
        per_depth.append(For(strip, first_row, end_row, per_strip, step=strip_step))
        height = writer.let(per_strip, (end_row - strip).at_most(strip_step))
        tile_start = (strip - first_row) * writer.argument(0 if one_pass else self.column_block)
        left_block = [left, self._describe(self.left, self.rows), strip, height, first_depth, deep]
        places = [Address(packed_left, ZERO), Address(packed_right, ZERO), deep, Address(tile, tile_start)]
        per_strip.append(Call("multiply", self.dtype, [*left_block, *places, columns, tile_stride, first_depth]))
        per_strip.append(When((first_depth + deep).equals(whole_depth), finished))

        row = writer.counter()
        per_row: list[Statement] = []
        finished.append(For(row, 0, height, per_row))
        position |= writer.unravel(per_row, strip + row, self.rows)
        self._epilogue(per_row, position, first_column, columns, tile, tile_start + row * tile_stride)
        return writer.finish(top)

    def _epilogue(
        self,
        body: list[Statement],
        position: Position,
        first_column: Expression,
        columns: Expression,
        tile: Memory,
        tile_row: Expression,
    ) -> None:
        lane = self.writer.counter()
        producers = {node.write.value: node for node in self.nodes}
        here = {**position, self.columns: first_column + lane}
        point = Point(self.writer, producers, here, [], (self.columns, body))
        result = self.product.write.value
        point.known[result] = self.writer.let(point.body, Apply(COPY, (load(tile, tile_row + lane),), result.dtype))
        point.store(self.stored)
        body.append(For(lane, 0, columns, point.body, vector=True))
