"""The kernels of a matrix product and the maps that follow it, around native/product.cuh.

The product's axes fall into rows and columns (which only one operand walks), depth (the summed axes) and batch. A block
makes one tile of the result. If there are few tiles, blocks share out the depth too, and a second kernel adds them up.
"""

import math
from collections.abc import Sequence

from benday.backends.codegen.c_source import stored_type
from benday.backends.codegen.syntax import ZERO, Address, Apply, Do, Expression, Index, Lambda, Statement, Variable
from benday.backends.codegen.writer import Loop, Point, Position, join_axes, memory_order, outside_accesses, volume
from benday.backends.cuda.fused import FusedGrid
from benday.backends.cuda.tiles import SMALLEST_TILE, tile_bytes, tile_headers
from benday.backends.cuda.writer import PACK, GridWriter, Kernel, Workshop, power_of_two
from benday.base.sizes import ceil_divide, round_up
from benday.ir.access import Access, Value
from benday.ir.nodes import COPY, Contraction, Map, Node, Reduce
from benday.ir.types import INT64, DType, widened
from benday.ops.arrays.elementwise import TABLE

#: The sums of a larger tile would leave no space for a second block in the registers.
MOST_TILE_BYTES, LONGEST_SIDE = 128 * 64 * 4, 128
DEPTH_BYTES = 64
#: A small product only waits for memory, once for each step along its depth. So it has small tiles and long steps.
MOST_SMALL_MULTIPLIES, SMALL_SIDE, SMALL_DEPTH_BYTES = 1 << 24, 32, 256
#: About two for each processor of the largest cards.
BUSY_BLOCKS = 256
SHALLOWEST_PART = 256


def product_kernels(workshop: Workshop, nodes: Sequence[Node], stored: Sequence[Access]) -> list[Kernel]:
    product = next(node for node in nodes if isinstance(node, Contraction))
    dtype, write = workshop.product_type(product.reads, product.write), product.write
    whole = TiledProduct(workshop, nodes, stored, dtype)
    parts = min(BUSY_BLOCKS // whole.blocks, volume(whole.depth) // SHALLOWEST_PART)
    if parts < 2:
        return [whole.build()]

    part_depth = round_up(ceil_divide(volume(whole.depth), parts), whole.tile_depth)
    domain = (ceil_divide(volume(whole.depth), part_depth), *write.shape)
    partial = Access.dense(
        workshop.scratch_value(widened(dtype), domain[0] * write.size),
        domain,
        [0, *(axis + 1 for axis in memory_order(range(len(write.shape)), stored))],
    )
    first = partial.select(range(1, len(domain)))
    summing = TiledProduct(workshop, [Contraction(product.op, product.reads, [first])], [first], dtype)

    def for_all_parts(access: Access) -> Access:
        return access._replace(shape=(domain[0], *access.shape), strides=(0, *access.strides))

    total = for_all_parts(write._replace(value=Value("total", widened(dtype))))
    finishing = [
        Reduce(product.op, [partial], [total], TABLE["Add"].function(total.value.dtype), 0),
        Map(product.op, [total], [for_all_parts(write)], COPY),
        *(node.with_accesses(for_all_parts) for node in nodes if node is not product),
    ]
    return [summing.build(part_depth), FusedGrid(workshop, finishing, list(map(for_all_parts, stored))).build()]


class TiledProduct:
    """Builds the CUDA kernel of a matrix product and its epilogue, with a block for each tile of the result."""

    def __init__(self, workshop: Workshop, nodes: Sequence[Node], stored: Sequence[Access], dtype: DType) -> None:
        self.workshop, self.writer, self.nodes, self.stored, self.dtype = workshop, GridWriter(), nodes, stored, dtype
        self.product = next(node for node in nodes if isinstance(node, Contraction))
        (left, right), domain = self.product.reads, self.product.write.shape
        accesses, order = outside_accesses(nodes, stored), memory_order(range(len(domain)), stored)
        if left.strides[innermost := [axis for axis in order if domain[axis] > 1][-1]] and not right.strides[innermost]:
            left, right = right, left  # so that neighbouring columns are neighbours in the result

        def loops_of(*kinds: tuple[bool, bool]) -> list[Loop]:
            axes = [axis for axis in order if (bool(left.strides[axis]), bool(right.strides[axis])) in kinds]
            return join_axes(domain, axes, accesses)

        self.left, self.right = left, right
        self.rows, self.columns = loops_of((True, False)), loops_of((False, True))
        self.batch = loops_of((True, True), (False, False))
        deep = range(len(domain), len(left.shape))
        leader = right if any(right.strides[axis] == 1 for axis in deep) else left
        self.depth = join_axes(left.shape, sorted(deep, key=lambda axis: -abs(leader.strides[axis])), [left, right])
        is_small = math.prod(left.shape) <= MOST_SMALL_MULTIPLIES
        longest, row_bytes = (SMALL_SIDE, SMALL_DEPTH_BYTES) if is_small else (LONGEST_SIDE, DEPTH_BYTES)
        self.tile_depth = power_of_two(volume(self.depth), DEPTH_BYTES // dtype.itemsize, row_bytes // dtype.itemsize)
        if volume(self.depth) <= self.tile_depth:  # it is all epilogue, which gains from more blocks at once
            longest = min(longest, LONGEST_SIDE // 2)
        self.tile = [power_of_two(volume(loops), SMALLEST_TILE, longest) for loops in (self.rows, self.columns)]
        while self.tile[0] * self.tile[1] * widened(dtype).itemsize > MOST_TILE_BYTES or (
            self.blocks < BUSY_BLOCKS // 2 and max(self.tile) == LONGEST_SIDE
        ):
            self.tile[self.tile[1] >= self.tile[0]] //= 2

    @property
    def tiles(self) -> list[Loop]:
        return [
            Loop(ceil_divide(volume(loops), size), {})
            for loops, size in zip((self.rows, self.columns), self.tile, strict=True)
        ]

    @property
    def blocks(self) -> int:
        return volume([*self.batch, *self.tiles])

    def _offsets(self, access: Access, loops: Sequence[Loop], first: Index = 0) -> Lambda:
        number, body = self.writer.counter(), list[Statement]()
        return Lambda([number], body, self.writer.offset(access, self.writer.unravel(body, number + first, loops)))

    def _side(
        self, access: Access, across: list[Loop], size: int, first: Expression, position: Position
    ) -> tuple[str, list[Index], int]:
        """Return the template and the arguments that describe an operand, and its bytes of shared memory."""
        writer, loops = self.writer, [*self.batch, *across, *self.depth]
        steps = [abs(nest[-1].strides[access]) if nest else 0 for nest in (self.depth, across)]
        is_along = 0 < steps[0] <= steps[1] or not across
        run = (self.depth if is_along else across)[-1]
        shape = (size, self.tile_depth) if is_along else (self.tile_depth, size)
        arguments: list[Index] = [
            Address(writer.operand(access), writer.offset(access, position)),
            writer.argument(volume(across)) - first,
            self._offsets(access, across, first),
            self._offsets(access, self.depth),
        ]
        template = f"side<{size}, {int(is_along)}, {PACK if self.workshop.has_packs(access, run, loops) else 1}>"
        return template, arguments, tile_bytes(self.dtype, *shape) + sum(shape) * INT64.itemsize

    def _epilogue(self, position: Position, firsts: Sequence[Expression], shift: Expression) -> Lambda:
        writer, result, body = self.writer, self.product.write.value, list[Statement]()
        counters, total = [writer.counter(), writer.counter()], Variable("total", widened(self.dtype))
        for loops, first, counter in zip((self.rows, self.columns), firsts, counters, strict=True):
            position = position | writer.unravel(body, first + counter, loops)
        point = Point(writer, {node.write.value: node for node in self.nodes}, position | self._shifted(shift), body)
        point.known[result] = writer.let(body, Apply(COPY, (total,), result.dtype))
        point.store(self.stored)
        return Lambda([*counters, total], body)

    def _shifted(self, part: Expression) -> Position:
        """Return the position of a part's results, which follow those of the part before."""
        return {} if part == ZERO else {Loop(1, {self.stored[0]: self.stored[0].size}): part}

    def build(self, part_depth: int | None = None) -> Kernel:
        writer, top, tiles, depth = self.writer, list[Statement](), self.tiles, volume(self.depth)
        parts = [Loop(ceil_divide(depth, part_depth), {})] if part_depth else []
        position = writer.each_block(top, [*parts, *self.batch, *tiles])
        part, deep = position.pop(parts[0]) if parts else ZERO, writer.argument(part_depth or depth)
        firsts = [writer.let(top, position.pop(loop) * size) for loop, size in zip(tiles, self.tile, strict=True)]
        left, of_left, left_bytes = self._side(self.left, self.rows, self.tile[0], firsts[0], position)
        right, of_right, right_bytes = self._side(self.right, self.columns, self.tile[1], firsts[1], position)
        ends = part * deep, (part * deep + deep).at_most(writer.argument(depth))
        template = (
            f"multiply<{stored_type(self.dtype)}, {self.tile_depth}>(shared, {left}({{0}}, {{1}}, {{2}}, {{3}}), "
            f"{right}({{4}}, {{5}}, {{6}}, {{7}}), {{8}}, {{9}}, {{10}})"
        )
        top.append(Do(template, [*of_left, *of_right, *ends, self._epilogue(position, firsts, part)]))
        writer.headers = tile_headers(self.dtype, "product.cuh")
        writer.shared_bytes = max(left_bytes + right_bytes, tile_bytes(widened(self.dtype), *self.tile))
        return writer.kernel(top)
