"""The kernels of a matrix product and the maps that follow it, around native/product.cuh.

The product's axes fall into rows and columns (which only one operand walks), depth (the summed axes) and batch. A block
makes one tile of the result. If there are few tiles, blocks share out the depth too, and a second kernel adds them up.
Shallow products of one shape, such as those of two adapters, can share a kernel.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from benday.backends.codegen.c_source import stored_type
from benday.backends.codegen.syntax import (
    ZERO,
    Address,
    Apply,
    Do,
    Expression,
    Index,
    Lambda,
    Memory,
    Statement,
    load,
)
from benday.backends.codegen.writer import Loop, Position, join_axes, memory_order, outside_accesses, volume
from benday.backends.cuda.fused import FusedGrid, PackPoint, Packs
from benday.backends.cuda.quantized import decoding
from benday.backends.cuda.tiles import SMALLEST_TILE, tile_bytes, tile_headers
from benday.backends.cuda.writer import PACK, GridWriter, Kernel, Workshop, calculated, power_of_two
from benday.base.sizes import ceil_divide, round_up
from benday.ir.access import Access, Value
from benday.ir.nodes import COPY, Contraction, Map, Node, Reduce, products_in
from benday.ir.types import INT64, DType, widened
from benday.ops.arrays.elementwise import TABLE
from benday.ops.layers.quantized import DECODED_RUN

#: The sums of a larger tile would leave no space for a second block in the registers.
MOST_TILE_BYTES, LONGEST_SIDE = 128 * 64 * 4, 128
DEPTH_BYTES = 64
#: A small or thin product only waits for memory, once for each step along its depth. So it has small tiles, and long
#: steps.
MOST_SMALL_MULTIPLIES, SMALL_SIDE, SMALL_DEPTH_BYTES = 1 << 24, 32, 256
#: About two for each processor of the largest cards.
BUSY_BLOCKS = 256
SHALLOWEST_PART, FEWEST_PARTS = 256, 3


def product_kernels(workshop: Workshop, nodes: Sequence[Node], stored: Sequence[Access]) -> list[Kernel]:
    whole = TiledProduct(workshop, nodes, stored)
    product, _, _, depth, dtype, tile_depth = whole.multiplications[0]
    write, parts = product.write, min(BUSY_BLOCKS // whole.blocks, volume(depth) // SHALLOWEST_PART)
    if parts < FEWEST_PARTS:
        return [whole.build()]

    part_depth = round_up(ceil_divide(volume(depth), parts), tile_depth)
    domain = (ceil_divide(volume(depth), part_depth), *write.shape)
    partial = Access.dense(
        workshop.scratch_value(widened(dtype), domain[0] * write.size),
        domain,
        [0, *(axis + 1 for axis in memory_order(range(len(write.shape)), stored))],
    )
    first = partial.select(range(1, len(domain)))
    summing = TiledProduct(workshop, [replace(product, writes=[first])], [first], dtype)

    def for_all_parts(access: Access) -> Access:
        return access._replace(shape=(domain[0], *access.shape), strides=(0, *access.strides))

    total = for_all_parts(write._replace(value=Value("total", widened(dtype))))
    finishing = [
        Reduce(product.op, [partial], [total], TABLE["Add"].function(total.value.dtype), 0),
        Map(product.op, [total], [for_all_parts(write)], COPY),
        *(node.with_accesses(for_all_parts) for node in nodes if node is not product),
    ]
    return [summing.build(part_depth), FusedGrid(workshop, finishing, list(map(for_all_parts, stored))).build()]


class Multiplication(NamedTuple):
    """One product of a kernel. Its left operand walks the rows, and its right one the columns."""

    product: Contraction
    left: Access
    right: Access
    depth: list[Loop]
    dtype: DType  # in which it multiplies
    tile_depth: int


class TiledProduct:
    """Builds the CUDA kernel of matrix products and their epilogue, with a block for each tile of the result."""

    def __init__(
        self, workshop: Workshop, nodes: Sequence[Node], stored: Sequence[Access], dtype: DType | None = None
    ) -> None:
        """A product multiplies in `dtype`, or by default in the type that its own tensors call for."""
        self.workshop, self.writer, self.nodes, self.stored = workshop, GridWriter(), nodes, stored
        products = products_in(nodes)
        (left, right), domain = products[0].reads[:2], products[0].write.shape
        self.accesses, order = outside_accesses(nodes, stored), memory_order(range(len(domain)), stored)
        if left.strides[innermost := [axis for axis in order if domain[axis] > 1][-1]] and not right.strides[innermost]:
            left, right = right, left  # so that neighbouring columns are neighbours in the result

        def loops_of(*kinds: tuple[bool, bool]) -> list[Loop]:
            axes = [axis for axis in order if (bool(left.strides[axis]), bool(right.strides[axis])) in kinds]
            return join_axes(domain, axes, self.accesses)

        self.rows, self.columns = loops_of((True, False)), loops_of((False, True))
        self.batch = loops_of((True, True), (False, False))
        shorter, longer = sorted((volume(self.rows), volume(self.columns)))
        is_thin = shorter <= SMALL_SIDE and volume(self.batch) * longer <= LONGEST_SIDE * BUSY_BLOCKS
        is_small = products[0].depth > SMALL_SIDE and (is_thin or left.size <= MOST_SMALL_MULTIPLIES)
        longest, row_bytes = (SMALL_SIDE, SMALL_DEPTH_BYTES) if is_small else (LONGEST_SIDE, DEPTH_BYTES)
        self.multiplications = [self._multiplication(product, dtype, row_bytes) for product in products]
        self.sum_type = widened(self.multiplications[0].dtype)
        if products[0].depth <= self.multiplications[0].tile_depth:  # all epilogue, which gains from more blocks
            longest = min(longest, LONGEST_SIDE // 2)
        self.tile = [power_of_two(volume(loops), SMALLEST_TILE, longest) for loops in (self.rows, self.columns)]
        while len(products) * self.tile[0] * self.tile[1] * self.sum_type.itemsize > MOST_TILE_BYTES or (
            self.blocks < BUSY_BLOCKS // 2 and max(self.tile) == LONGEST_SIDE
        ):
            self.tile[self.tile[1] >= self.tile[0]] //= 2

    def _multiplication(self, product: Contraction, dtype: DType | None, row_bytes: int) -> Multiplication:
        left, right = product.reads[:2]
        if any(loop.strides[left] for loop in self.columns) or any(loop.strides[right] for loop in self.rows):
            left, right = right, left
        dtype = self.workshop.product_type(product.reads[:2], product.write) if dtype is None else dtype
        deep = range(len(product.write.shape), len(left.shape))
        leader = right if any(right.strides[axis] == 1 for axis in deep) else left
        depth = join_axes(left.shape, sorted(deep, key=lambda axis: -abs(leader.strides[axis])), [left, right])
        tile_depth = power_of_two(volume(depth), DEPTH_BYTES // dtype.itemsize, row_bytes // dtype.itemsize)
        return Multiplication(product, left, right, depth, dtype, tile_depth)

    @property
    def tiles(self) -> list[Loop]:
        sides = zip((self.rows, self.columns), self.tile, strict=True)
        return [Loop(ceil_divide(volume(loops), size), {}) for loops, size in sides]

    @property
    def blocks(self) -> int:
        return volume([*self.batch, *self.tiles])

    def build(self, part_depth: int | None = None) -> Kernel:
        """Build the kernel. With a `part_depth`, a block sums only so much of the depth, into a result of its own."""
        writer, top, tiles = self.writer, list[Statement](), self.tiles
        parts = [Loop(ceil_divide(self.multiplications[0].product.depth, part_depth), {})] if part_depth else []
        position = writer.each_block(top, [*parts, *self.batch, *tiles])
        part = position.pop(parts[0]) if parts else ZERO
        firsts = [writer.let(top, position.pop(loop) * size) for loop, size in zip(tiles, self.tile, strict=True)]
        counts = [
            writer.argument(volume(loops)) - first
            for loops, first in zip((self.rows, self.columns), firsts, strict=True)
        ]
        starts = []  # of each product's sums in shared memory
        for multiplication in self.multiplications:
            depth = multiplication.product.depth
            deep = writer.argument(part_depth or depth)
            ends = part * deep, (part * deep + deep).at_most(writer.argument(depth))
            left, of_left, left_bytes = self._operand(multiplication, 0, position, firsts[0], counts[0])
            right, of_right, right_bytes = self._operand(multiplication, 1, position, firsts[1], counts[1])
            function = f"multiply<{stored_type(multiplication.dtype)}, {multiplication.tile_depth}>"
            template = f"{function}(shared + {writer.shared_bytes}, {left}, {right}, {{}}, {{}})"
            top.append(Do(template, [*of_left, *of_right, *ends]))
            starts.append(writer.shared_bytes)
            writer.shared_bytes += round_up(max(left_bytes + right_bytes, tile_bytes(self.sum_type, *self.tile)), 128)
            writer.headers += tile_headers(multiplication.dtype, "product.cuh")
            if not multiplication.product.is_plain:
                writer.headers.append("quantized.cuh")
        if parts:  # a part's results follow those of the part before
            position[Loop(1, {self.stored[0]: self.stored[0].size})] = part
        packs = self._packs()
        epilogue = self._epilogue(packs, position, firsts, starts)
        top.append(
            Do(f"each_run<{self.tile[0]}, {self.tile[1]}, {packs.lanes}>({{}}, {{}}, {{}})", [*counts, epilogue])
        )
        return writer.kernel(top)

    def _offsets(self, access: Access, loops: Sequence[Loop], first: Index = 0) -> Lambda:
        number, body = self.writer.counter(), list[Statement]()
        return Lambda([number], body, self.writer.offset(access, self.writer.unravel(body, number + first, loops)))

    def _operand(
        self, multiplication: Multiplication, side: int, position: Position, first: Expression, count: Expression
    ) -> tuple[str, list[Index], int]:
        """Return the template and the arguments of the left (0) or right (1) operand, and its shared bytes."""
        product, left, right, depth, dtype, tile_depth = multiplication
        writer, access, across, size = (
            self.writer,
            (left, right)[side],
            (self.rows, self.columns)[side],
            self.tile[side],
        )
        steps = [abs(nest[-1].strides[access]) if nest else 0 for nest in (depth, across)]
        is_along = 0 < steps[0] <= steps[1] or not across
        offset, start = writer.counter(), writer.offset(access, position)
        if access.in_memory:
            run, loops = (depth if is_along else across)[-1], [*self.batch, *across, *depth]
            length = PACK if self.workshop.has_packs(access, run, loops) else 1
            address = Address(writer.operand(access), start + offset)
            reading = Lambda([offset], [], calculated(f"run_from<{length}>({{0}})", address))
        else:
            length, reading = DECODED_RUN, decoding(writer, product, offset, start)
        arguments: list[Index] = [reading, count, self._offsets(access, across, first), self._offsets(access, depth)]
        template = f"side<{size}, {int(is_along)}, {length}, {stored_type(access.value.dtype)}>({{}}, {{}}, {{}}, {{}})"
        shape = (size, tile_depth) if is_along else (tile_depth, size)
        return template, arguments, tile_bytes(dtype, *shape) + sum(shape) * INT64.itemsize

    def _packs(self) -> Packs:
        """Return how the epilogue walks the columns."""
        loops, rank = [*self.batch, *self.rows, *self.columns], len(self.stored[0].shape)
        vector = self.columns[-1] if self.columns else Loop(1, dict.fromkeys(self.accesses, 0))
        elementwise = (access for access in self.accesses if len(access.shape) == rank)
        return Packs(vector, {access for access in elementwise if self.workshop.has_packs(access, vector, loops)})

    def _epilogue(
        self, packs: Packs, position: Position, firsts: Sequence[Expression], starts: Sequence[int]
    ) -> Lambda:
        """Return the function that finishes the pack which begins at a row and a column of the tile."""
        writer, body = self.writer, list[Statement]()
        (row, column), position = (writer.counter(), writer.counter()), {packs.vector: ZERO} | position
        position |= writer.unravel(body, firsts[0] + row, self.rows) | writer.unravel(
            body, firsts[1] + column, self.columns
        )
        point = PackPoint(writer, {node.write.value: node for node in self.nodes}, packs, position, body)
        tile = f"tile<{stored_type(self.sum_type)}, {self.tile[0]}, {self.tile[1]}>"
        for multiplication, start in zip(self.multiplications, starts, strict=True):
            name, result = writer.name("sums"), multiplication.product.write.value
            in_tile = f"&(({tile} *)(shared + {start}))->at[{{}}][{{}}]"
            body.append(Do(f"const auto {name} = run_from<{packs.lanes}>({in_tile})", [row, column]))
            total = load(Memory(f"{name}.at", self.sum_type), point.lane)
            point.known[result] = writer.let(point.body, Apply(COPY, (total,), result.dtype))
        point.store(self.stored)
        point.close()
        return Lambda([row, column], body)
