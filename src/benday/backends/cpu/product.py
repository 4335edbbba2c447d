"""The loop nest of a matrix product and the maps that follow it, around the packed core.

The product's axes fall into rows (which only one operand walks), one axis of columns (which only the other walks),
depth (the summed axes) and batch (the rest). Rows and depth may each be several strided axes, which is all that a
convolution needs. A task owns a block of the result. It packs a block of the column operand, which stays in the
second-level cache, runs strips of rows against it, and applies the maps to each strip while that is still in cache.

In a grouped product, a task owns a block of columns of one group, and reads from the offsets which rows that has.
"""

from collections.abc import Sequence

from benday.backends.codegen.syntax import (
    ONE,
    ZERO,
    Address,
    Apply,
    Call,
    Do,
    Expression,
    For,
    Memory,
    Number,
    Procedure,
    Statement,
    When,
    choice,
    load,
)
from benday.backends.codegen.writer import (
    TASK_WORK,
    Loop,
    Point,
    Position,
    Writer,
    join_axes,
    lanes_for,
    memory_order,
    outside_accesses,
    volume,
    work_of,
)
from benday.backends.cpu.cores import SHORTEST_INT16_SIDE, core_for, packed_left_size, packed_right_size
from benday.backends.cpu.grouped import RowGroups, bounds_at
from benday.backends.cpu.headers import GGUF_DECODER
from benday.backends.cpu.side_products import SideProduct, depth_loops
from benday.backends.cpu.tuning import Tuning
from benday.base.sizes import ceil_divide, even_block, round_up
from benday.ir.access import Access, Value
from benday.ir.nodes import COPY, BlockProduct, GgufProduct, NBitsProduct, Node, products_in
from benday.ir.types import BFLOAT16, FLOAT16, INT16, DType, widened
from benday.ops.layers.quantized import DECODED_RUN

# Every target's register tile divides these two, so a plan does not depend on the target.
TILE_ROWS = 24
TILE_COLUMNS = 32
NARROW_BLOCK = 64  # for a single strip of rows, which uses each packed column at once
#: Multiply-adds in the core that take as long as one simple operation outside it.
MULTIPLIES_PER_WORK = 4
PACKING_OVER_READING = 4
#: Multiplying so many columns takes as long as reading the left operand once more.
COLUMNS_PER_READING = 8
INT16_RUN = 32  # the elements along the depth that the widest vector holds
SHORT_TASK = 64 * TASK_WORK
LOW_PRECISION_FORMATS = {FLOAT16: 1, BFLOAT16: 2}

Span = tuple[Expression, Expression]  # the first of a run, and how many


class ProductNest:
    """Builds the CPU kernel of a matrix product and its epilogue."""

    def __init__(self, writer: Writer, nodes: Sequence[Node], stored: Sequence[Access], tuning: Tuning) -> None:
        self.writer, self.nodes, self.stored, self.blocks = writer, nodes, stored, tuning.blocks
        self.product, *sides = products_in(nodes)
        self.dtype = widened(self.product.write.value.dtype)
        domain = self.product.write.shape
        accesses = outside_accesses(nodes, stored)
        order = memory_order(range(len(domain)), stored)
        left, right = self.product.reads[:2]
        grouping = self.product.grouping
        self.groups = RowGroups(writer, self.product) if grouping and grouping.axis == "rows" else None
        self.has_grouped_depth = bool(grouping) and not self.groups
        self._is_empty: Expression | None = None  # whether a task's group of the depth is

        def loops_of(left_moves: bool, right_moves: bool) -> list[Loop]:
            kind = (left_moves, right_moves)
            axes = [axis for axis in order if (bool(left.strides[axis]), bool(right.strides[axis])) == kind]
            return join_axes(domain, axes, accesses)

        def merit(loop: Loop) -> float:
            filled = loop.extent / round_up(loop.extent, 16)
            # A few columns of a deep product spare the larger operand its packing, if that can be read in place.
            own, other, across = (of_left, right, of_right) if loop in of_left else (of_right, left, of_left)
            are_few = volume(own) <= min(TILE_COLUMNS, volume(across) // 4) and volume(self.depth) > self.blocks.columns
            if are_few and self.depth[-1].strides[other] == 1:
                return filled * 2.5
            return filled * (2 if abs(loop.strides[stored[0]]) == 1 else 1)

        self.depth = depth_loops(self.product)
        of_left, of_right = loops_of(True, False), loops_of(False, True)
        usual = max([*of_right, *of_left] or [Loop(1, dict.fromkeys(accesses, 0))], key=merit)
        self.is_decoded = isinstance(self.product, BlockProduct)
        self.columns = self._choose_columns(of_left, of_right) or usual
        if self.groups:  # its offsets count the rows in the order in which they lie
            of_left.sort(key=lambda loop: -abs(loop.strides[left]))
        if self.is_decoded or self.groups:
            # Fusion may have cut the matrix's columns into groups. Only those within one group are neighbours.
            self.columns = min(of_right, key=lambda loop: abs(loop.strides[right]))
        if self.columns in of_left:
            left, right, of_left, of_right = right, left, of_right, of_left
        self.left, self.right, self.rows, self.columns.is_vector = left, right, of_left, True
        others = [loop for loop in of_right if loop is not self.columns]
        self.batch = [*loops_of(True, True), *loops_of(False, False), *others]
        #: The most rows that meet one matrix.
        self.most_rows = self._most_rows(self.rows)
        self.core = self._choose_core(tuning)
        self._sides: dict[SideProduct, DType] = {}  # each with its core
        for side in (SideProduct(writer, node, self.rows, self.columns, self.groups) for node in sides):
            suits_int16 = self.core == INT16 and self._suits_int16(side.left, side.right, side.depth)
            self._sides[side] = core_for(side.node, tuning, suits_int16)
        if self.core in (INT16, BFLOAT16) and tuning.bfloat16_method != "widening":
            self.blocks = self.blocks._replace(columns=self.blocks.low_precision_columns)
        self._choose_blocks(tuning.threads)

    def _most_rows(self, rows: Sequence[Loop]) -> int:
        return self.product.grouping.longest if self.groups and self.product.grouping else volume(rows)

    def _choose_core(self, tuning: Tuning) -> DType:
        return core_for(self.product, tuning, self._suits_int16(self.left, self.right, self.depth))

    def _suits_int16(self, left: Access, right: Access, depth: Sequence[Loop]) -> bool:
        """Return whether a product is large enough for int16, and its operands can be read in whole vectors."""

        def has_runs(access: Access, across: Sequence[Loop]) -> bool:
            inner = [depth[-1], *across[-1:]]
            return any(loop.strides[access] == 1 and loop.extent >= SHORTEST_INT16_SIDE for loop in inner)

        is_large = min(volume(self.rows), self.columns.extent, volume(depth)) >= SHORTEST_INT16_SIDE
        return is_large and has_runs(left, self.rows) and (not right.in_memory or has_runs(right, [self.columns]))

    def _choose_columns(self, of_left: list[Loop], of_right: list[Loop]) -> Loop | None:
        """Return None. A subclass returns a loop here if it needs other columns than the packed core would like."""
        return None

    def _choose_blocks(self, threads: int) -> None:
        """Choose the block sizes. Only the depth's blocks affect rounding, and they depend on the shape alone."""
        rows, columns, depth = self.most_rows, self.columns.extent, volume(self.depth)
        run = max(DECODED_RUN if self.is_decoded else 8, INT16_RUN if self.core == INT16 else 0)
        self.depth_block = min(depth, even_block(depth, self.blocks.depth, run))
        # A shallow product takes longer rows, which its epilogue streams through faster.
        widest = (
            min(self.blocks.columns * self.blocks.depth // self.depth_block, self.blocks.widest)
            if depth < self.blocks.columns
            else self.blocks.columns
        )
        self.column_block = even_block(
            columns, widest if rows > self.blocks.strip else min(NARROW_BLOCK, widest), TILE_COLUMNS
        )
        self.row_block = even_block(rows, self.blocks.rows, TILE_ROWS)
        # Each block of rows packs the right operand again, and each block of columns reads or packs the left.
        dearer = PACKING_OVER_READING if self._is_left_in_place and self.core != INT16 else 1
        # The int16 core refines whole register tiles, so those must have the same rows however the work is split.
        row_multiple = TILE_ROWS if self.core == INT16 else TILE_ROWS // 2
        while self._needs_more_tasks(threads):
            factor = dearer if self.column_block > TILE_COLUMNS else 1
            if self.row_block > max(min(self.column_block, depth) * factor, TILE_ROWS) and not self.groups:
                self.row_block = round_up(ceil_divide(rows, 2 * ceil_divide(rows, self.row_block)), row_multiple)
            elif self.column_block > TILE_COLUMNS:
                self.column_block = round_up(self.column_block // 2, TILE_COLUMNS)
            else:
                break
        self._even_out(threads)

    def _even_out(self, threads: int) -> None:
        """Narrow the column blocks if the tasks then divide better among the threads.

        With eleven tasks, one of two threads would wait a sixth of the time.
        """

        def duration(width: int) -> int:
            self.column_block = width
            return ceil_divide(self._units(), threads) * (width + COLUMNS_PER_READING)

        if threads > 1 and self._is_left_in_place and self._work() > SHORT_TASK:
            widest = self.column_block
            self.column_block = min(range(widest, widest // 2, -TILE_COLUMNS), key=duration)

    @property
    def _is_left_in_place(self) -> bool:
        return abs(self.depth[-1].strides[self.left]) == 1

    def _needs_more_tasks(self, threads: int) -> bool:
        """Return whether to split the work further.

        Two tasks for each thread even out their speeds. Short tasks would lose more than that in packing again.
        """
        is_even = self._units() == threads and self._work() < SHORT_TASK
        return threads > 1 and self._units() < 2 * threads and not is_even and self._work() > 4 * TASK_WORK

    def _row_tasks(self, row_block: int) -> Loop:
        """Return the loop over the tasks that share a block of columns: one for each block of rows, or each group."""
        return self.groups.loop if self.groups else Loop(ceil_divide(volume(self.rows), row_block), {})

    def _open_rows(
        self, body: list[Statement], position: Position, tasks: Loop, row_block: int
    ) -> tuple[list[Statement], Expression, Expression]:
        """Take `tasks` out of `position`. Return the body that does a block of rows, its first row and its end."""
        if self.groups:
            return self.groups.open(body, position, row_block)
        step = self.writer.argument(row_block)
        first_row = self.writer.let(body, position.pop(tasks) * step)
        return (
            body,
            first_row,
            self.writer.let(body, (first_row + step).at_most(self.writer.argument(volume(self.rows)))),
        )

    def _depth_range(self, body: list[Statement], position: Position) -> tuple[Expression, Expression]:
        """Return where a task's sums begin and end along the depth."""
        if not self.has_grouped_depth:
            return ZERO, self.writer.argument(volume(self.depth))
        offsets = self.product.reads[-1]
        first, end = bounds_at(self.writer, body, offsets, self.writer.offset(offsets, position))
        # An empty group sums the first row, so that its epilogue runs too. That then takes zeros for the sums.
        self._is_empty = self.writer.let(body, first.equals(end))
        first, end = choice(self._is_empty, ZERO, first), choice(self._is_empty, ONE, end)
        return self.writer.let(body, first), self.writer.let(body, end)

    def _units(self) -> int:
        column_blocks = ceil_divide(self.columns.extent, self.column_block)
        return volume(self.batch) * self._row_tasks(self.row_block).extent * column_blocks

    def _work(self) -> int:
        area = min(self.row_block, volume(self.rows)) * min(self.column_block, self.columns.extent)
        return area * (volume(self.depth) // MULTIPLIES_PER_WORK + work_of(self.nodes))

    def _describe(self, access: Access, across: Sequence[Loop], depth: Sequence[Loop] | None = None) -> Address:
        """Return the table that tells the core how an operand is laid out (see kernel.h)."""
        depth = self.depth if depth is None else depth
        groups = [[(loop.extent, loop.strides[access]) for loop in loops] or [(1, 0)] for loops in (across, depth)]
        table = [
            LOW_PRECISION_FORMATS.get(access.value.dtype, 0),
            *map(len, groups),
            *(number for group in groups for pair in group for number in pair),
        ]
        return self.writer.table(table)

    def _right(self, body: list[Statement], position: Position, columns: Span, depth: Span) -> tuple[Address, Address]:
        """Return where the right operand's block of columns begins, and its layout. A quantized one is decoded."""
        writer, product = self.writer, self.product
        if not isinstance(product, BlockProduct):
            start = writer.offset(self.right, {**position, self.columns: columns[0]})
            start += self.groups.start_in(self.right) if self.groups else ZERO
            return Address(writer.operand(self.right), start), self._describe(self.right, [self.columns])
        is_deep = self.depth[0].strides[self.right] == 1  # the matrix's rows run along the depth
        groups = [loop for loop in self.batch if loop.strides[self.right]]
        length = volume(self.depth) if is_deep else volume([*groups, self.columns])
        stride = self.depth_block if is_deep else self.column_block
        assert is_deep or self.columns.extent % DECODED_RUN == 0, "fusion must leave whole runs to decode"
        # The decoder counts columns from the start of the matrix, and the loops from the start of their group.
        first_column, column_count = columns
        for loop in groups:
            first_column += position[loop] * writer.argument(
                loop.strides[self.right] // self.columns.strides[self.right]
            )
        columns = first_column, column_count
        decoded = Address(writer.scratch(self.dtype, self.depth_block * self.column_block), ZERO)
        region = [*columns, *depth] if is_deep else [*depth, *columns]
        region[0] += self.groups.start_in(self.right, length) if self.groups else ZERO
        body.append(self._decoding(product, length, [*region, decoded, writer.argument(stride)]))
        across, along = (stride, 1) if is_deep else (1, stride)
        return decoded, writer.table([0, 1, 1, self.column_block, across, self.depth_block, along])

    def _packed_right(
        self, body: list[Statement], position: Position, columns: Span, depth: Span
    ) -> tuple[Address, Expression]:
        """Pack a block of the right operand. Return where it lies, and the first of the columns there to use."""
        size = packed_right_size(self.core, self.column_block, self.depth_block)
        packed = Address(self.writer.scratch(self.dtype, size), ZERO)
        right = self._right(body, position, columns, depth)
        first_depth = ZERO if self.is_decoded else depth[0]
        body.append(Call("pack", self.core, [*right, columns[1], first_depth, depth[1], packed]))
        return packed, ZERO

    def _decoding(self, product: BlockProduct, length: int, piece: Sequence[Expression]) -> Statement:
        """Return the call that decodes a piece of the matrix, whose rows have `length` elements.

        `piece` is its first row, its rows, its first column, its columns, where it goes, and the stride of that.
        """
        writer = self.writer
        tables = [Address(writer.operand(table), ZERO) for table in product.tables]
        if isinstance(product, GgufProduct):
            encoding = product.encoding
            layout = map(writer.argument, (encoding.row_bytes(length), encoding.interleaved_head_size))
            arguments = [*tables, *layout, *piece]
            placeholders = ", ".join(["{}"] * len(arguments))
            return Do(f"{GGUF_DECODER}{encoding.block_type.lower()}({placeholders})", arguments)
        assert isinstance(product, NBitsProduct)
        scale_format = LOW_PRECISION_FORMATS.get(product.reads[3].value.dtype, 0)
        form = writer.table(
            [product.bits, product.block.bit_length() - 1, ceil_divide(length, product.block), scale_format]
        )
        return Call("decode", self.dtype, [*[*tables, ZERO][:3], form, *piece])

    def build(self) -> Procedure:
        writer = self.writer
        depth = volume(self.depth)
        is_packed = not self._is_left_in_place  # longer strips then waste less of each cache line
        tiled_rows = round_up(self.row_block, TILE_ROWS)
        strip_rows = min(self.blocks.strip * (2 if is_packed and depth >= self.blocks.columns else 1), tiled_rows)
        one_pass = self.depth_block == depth
        packed_left = writer.scratch(self.dtype, packed_left_size(self.core, strip_rows, self.depth_block))
        tile = writer.scratch(self.dtype, (strip_rows if one_pass else tiled_rows) * self.column_block)

        top: list[Statement] = []
        body, unit = writer.share(top, self._units(), self._work())
        row_tasks = self._row_tasks(self.row_block)
        column_blocks = Loop(ceil_divide(self.columns.extent, self.column_block), {})
        position = writer.unravel(body, unit, [*self.batch, row_tasks, column_blocks])
        strip_step, tile_stride, depth_step = map(writer.argument, (strip_rows, self.column_block, self.depth_block))
        body, first_row, end_row = self._open_rows(body, position, row_tasks, self.row_block)
        first_column, columns = writer.block_of(
            body, position.pop(column_blocks), self.columns.extent, self.column_block
        )
        start_depth, end_depth = self._depth_range(body, position)
        left = Address(writer.operand(self.left), writer.offset(self.left, position))
        for side, core in self._sides.items():
            side.prepare(body, position, (first_column, columns), (strip_rows, self.column_block), core, self._describe)

        first_depth, strip = writer.counter(), writer.counter()
        per_depth: list[Statement] = []
        per_strip: list[Statement] = []
        finished: list[Statement] = []
        body.append(For(first_depth, start_depth, end_depth, per_depth, step=depth_step))
        deep = writer.let(per_depth, (end_depth - first_depth).at_most(depth_step))
        packed_right = self._packed_right(per_depth, position, (first_column, columns), (first_depth, deep))
        per_depth.append(For(strip, first_row, end_row, per_strip, step=strip_step))
        height = writer.let(per_strip, (end_row - strip).at_most(strip_step))
        tile_start = (strip - first_row) * writer.argument(0 if one_pass else self.column_block)
        left_block = [left, self._describe(self.left, self.rows), strip, height, first_depth, deep]
        places = [Address(packed_left, ZERO), *packed_right, ZERO, deep, Address(tile, tile_start)]
        done = first_depth - start_depth  # if any of the depth is, the sums go on from the tile
        per_strip.append(Call("multiply", self.core, [*left_block, *places, columns, tile_stride, done]))
        per_strip.append(When((first_depth + deep).equals(end_depth), finished))

        row = writer.counter()
        per_row: list[Statement] = []
        for side in self._sides:
            side.multiply(finished, strip, height)
        finished.append(For(row, 0, height, per_row))
        position |= writer.unravel(per_row, strip + row, self.rows)
        self._epilogue(per_row, position, first_column, columns, tile, tile_start + row * tile_stride, row)
        return writer.finish(top)

    def _epilogue(
        self,
        body: list[Statement],
        position: Position,
        first_column: Expression,
        columns: Expression,
        tile: Memory,
        tile_row: Expression,
        row_in_strip: Expression = ZERO,
    ) -> None:
        lane = self.writer.counter()
        producers = {node.write.value: node for node in self.nodes}
        here = {**position, self.columns: first_column + lane}
        point = Point(self.writer, producers, here, [], (self.columns, body))
        own_sum: Expression = load(tile, tile_row + lane)
        if self._is_empty:
            own_sum = choice(self._is_empty, Number(0, own_sum.dtype), own_sum)
        sums: dict[Value, Expression] = {self.product.write.value: own_sum}
        sums |= {side.node.write.value: side.element(row_in_strip, lane) for side in self._sides}
        for result, element in sums.items():
            point.known[result] = self.writer.let(point.body, Apply(COPY, (element,), result.dtype))
        point.store(self.stored)
        body.append(For(lane, 0, columns, point.body, vector=True, lanes=lanes_for(self.columns)))
