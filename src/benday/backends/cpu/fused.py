"""The loop nest of a group of maps and reductions over one domain.

Values along the row that a later stage needs wait in scratch memory, or are computed again when the row is too long
for that. A reduction along the vector loop has LANES partial results whatever the vector width is, so sums do not
depend on that.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from benday.backends.codegen.groups import Group
from benday.backends.codegen.syntax import (
    ZERO,
    Apply,
    Expression,
    For,
    Index,
    Memory,
    Number,
    Procedure,
    Statement,
    Store,
    load,
)
from benday.backends.codegen.writer import (
    LANES,
    LARGEST_LITERAL,
    TASK_WORK,
    Loop,
    Point,
    Position,
    Writer,
    lanes_for,
    volume,
    work_of,
)
from benday.backends.cpu.tuning import Blocks
from benday.base.sizes import ceil_divide, even_block
from benday.ir.access import Access, Value
from benday.ir.nodes import Node, Reduce

#: The taps of a smaller window, as of a depthwise convolution or a pooling, are written out.
LONGEST_UNROLLED_ROW = 49
MAP_BLOCK = 4096


class FusedNest(Group):
    """Builds the CPU kernel of a fused group of maps and reductions."""

    def __init__(self, writer: Writer, nodes: Sequence[Node], stored: Sequence[Access], blocks: Blocks) -> None:
        super().__init__(nodes, stored)
        self.blocks = blocks
        self.writer, in_memory = writer, [access for access in self.accesses if access.in_memory]
        is_overlapping = any(not access.select(access.moving_axes).is_injective for access in in_memory)
        self.is_window = is_overlapping or volume(self.reduced) <= LARGEST_LITERAL
        self.width = self.vector.extent if self.along_row else self._block_width()
        #: A row value is held in a small array, with a lane per column of a block.
        self.held: dict[Value, Memory] = {}
        self.waiting: dict[Value, Memory] = {}
        self.first: Expression = ZERO  # the block of the vector loop that a unit of work covers
        self.count: Expression = ZERO

    def _block_width(self) -> int:
        limit = self.blocks.sums if self.reduced else MAP_BLOCK
        if volume(self.kept) < 4:
            limit = min(limit, max(64, TASK_WORK // (volume(self.reduced) * work_of(self.nodes))))
        return min(self.vector.extent, even_block(self.vector.extent, limit, LANES))

    def build(self) -> Procedure:
        writer = self.writer
        top: list[Statement] = []
        blocks = Loop(ceil_divide(self.vector.extent, self.width), {})
        work = self.width * volume(self.reduced) * work_of(self.nodes)
        body, unit = writer.share(top, volume(self.kept) * blocks.extent, work)
        if self.along_row:
            position, self.count = writer.unravel(body, unit, self.kept), writer.run_length(self.width)
        else:
            position = writer.unravel(body, unit, [*self.kept, blocks])
            block, is_flat = position.pop(blocks), not self.kept and not self.reduced
            self.first, self.count = writer.block_of(body, block, self.vector.extent, self.width, is_flat)
        for stage in self.stages():
            self._hold_row_maps(body, position, stage.row_maps)
            if stage.sweeps:
                self._sweep(body, position, stage.reductions, stage.writes)
        if self.row_writes:
            with self._row_point(body, position) as (point, _):
                point.store(self.row_writes)
        return writer.finish(top)

    @contextmanager
    def _vector_point(
        self, body: list[Statement], position: Position, start: Expression, count: Index
    ) -> Iterator[tuple[Point, Expression]]:
        """Open a vector loop, and yield the point inside it and its lane."""
        lane = self.writer.counter()
        point = Point(self.writer, self.producers, {**position, self.vector: start + lane}, [], (self.vector, body))
        point.known = {value: load(memory, ZERO if self.along_row else lane) for value, memory in self.held.items()}
        yield point, lane
        body.append(For(lane, 0, count, point.body, vector=True, lanes=lanes_for(self.vector)))

    @contextmanager
    def _row_point(self, body: list[Statement], position: Position) -> Iterator[tuple[Point, Expression]]:
        if self.along_row:
            point = Point(self.writer, self.producers, position, body)
            point.known = {value: load(memory, ZERO) for value, memory in self.held.items()}
            yield point, ZERO
        else:
            with self._vector_point(body, position, self.first, self.count) as inside:
                yield inside

    def _hold_row_maps(self, body: list[Statement], position: Position, writes: list[Access]) -> None:
        if writes:
            with self._row_point(body, position) as (point, lane):
                for write in writes:
                    memory = self.writer.local(write.value.dtype, 1 if self.along_row else self.blocks.sums)
                    point.body.append(Store(memory, lane, point.get(write)))
                    self.held[write.value] = memory

    def _sweep(
        self, body: list[Statement], position: Position, reductions: list[Reduce], writes: list[Access] | None
    ) -> None:
        """Write one pass along the row. `writes` is None in all passes but the last."""
        writer = self.writer
        if not self.along_row and self.is_window and self._is_short_work(writes):
            self._unrolled_sweep(body, position, reductions)
            return
        lanes = self.blocks.sums if not self.along_row else LANES if self.width >= LANES else 1
        partials = {node: writer.local(node.write.value.dtype, lanes) for node in reductions}
        for node, memory in partials.items():
            reset_lane = writer.counter()
            reset = Store(memory, reset_lane, Number(node.identity, memory.dtype))
            body.append(For(reset_lane, 0, lanes if self.along_row else self.count, [reset], vector=True))
        position = dict(position)
        inner = writer.nest(body, self.reduced, position)
        row_start: Expression = ZERO
        for loop in self.reduced:
            row_start = (
                position[loop] if row_start == ZERO else row_start * writer.argument(loop.extent) + position[loop]
            )
        row_start = row_start * self.count
        ready = dict(self.waiting)
        for piece_body, start, count in self._pieces(inner, lanes if reductions else None):
            with self._vector_point(piece_body, position, start, count) as (point, lane):
                place = row_start + (start + lane if self.along_row else lane)
                point.known |= {value: load(memory, place) for value, memory in ready.items()}
                for node, memory in partials.items():
                    combined = Apply(node.function, (load(memory, lane), point.get(node.reads[0])), memory.dtype)
                    point.body.append(Store(memory, lane, combined))
                if writes is None:
                    self._keep_for_later(point, place, reductions, ready)
                else:
                    point.store(writes)
        for node, memory in partials.items():
            if self.along_row:
                self._combine_lanes(body, node, memory, lanes)
            self.held[node.write.value] = memory

    def _is_short_work(self, writes: list[Access] | None) -> bool:
        taps = volume(self.reduced)
        return not writes and not self.waiting and taps * max(len(self.nodes), 8) <= 8 * LONGEST_UNROLLED_ROW

    def _unrolled_sweep(self, body: list[Statement], position: Position, reductions: list[Reduce]) -> None:
        """Unroll a window's taps inside the vector loop, so that its sums stay in registers."""
        for loop in self.reduced:
            loop.is_written_out = volume(self.reduced) > LARGEST_LITERAL
        with self._vector_point(body, position, self.first, self.count) as (around, lane):
            sums: dict[Reduce, Expression] = {
                reduction: Number(reduction.identity, reduction.write.value.dtype) for reduction in reductions
            }
            for tap in product(*(map(Number, range(loop.extent)) for loop in self.reduced)):
                here = around.position | dict(zip(self.reduced, tap, strict=True))
                point = Point(self.writer, self.producers, here, around.body, around.hoist)
                point.known = dict(around.known)
                for node, before in sums.items():
                    combined = Apply(node.function, (before, point.get(node.reads[0])), before.dtype)
                    sums[node] = self.writer.let(around.body, combined)
            for node, result in sums.items():
                memory = self.held[node.write.value] = self.writer.local(result.dtype, self.blocks.sums)
                around.body.append(Store(memory, lane, result))

    def _pieces(self, body: list[Statement], lanes: int | None) -> Iterator[tuple[list[Statement], Expression, Index]]:
        """Yield, for each run of the vector loop, the body that it goes in, its first element and its length."""
        if not self.along_row or lanes is None:
            yield body, self.first, self.count
            return
        rest = self.width % lanes
        whole, start = self.writer.argument(self.width - rest) if rest else self.count, self.writer.counter()
        inner: list[Statement] = []
        body.append(For(start, 0, whole, inner, step=lanes))
        yield inner, start, lanes
        if rest:
            yield body, whole, self.count - whole

    def _keep_for_later(
        self, point: Point, place: Expression, reductions: list[Reduce], ready: dict[Value, Memory]
    ) -> None:
        length = volume(self.reduced) * self.width
        if length > self.blocks.kept_row:
            return
        needed = self.needed_after(point.known, reductions)
        for value, expression in point.known.items():
            if value in needed and value not in self.held and value not in ready:
                if value not in self.waiting:
                    self.waiting[value] = self.writer.scratch(value.dtype, length)
                point.body.append(Store(self.waiting[value], place, expression))

    def _combine_lanes(self, body: list[Statement], node: Reduce, memory: Memory, lanes: int) -> None:
        while lanes := lanes // 2:
            lane = self.writer.counter()
            pair = Apply(node.function, (load(memory, lane), load(memory, lane + lanes)), memory.dtype)
            body.append(For(lane, 0, lanes, [Store(memory, lane, pair)], vector=True))
