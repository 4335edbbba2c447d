"""The kernels that pack a matrix before a loop and multiply by it inside (ops/control_flow/packed_matrices.py)."""

from benday.backends.codegen.syntax import ZERO, Address, Call, Expression, Procedure, Statement
from benday.backends.codegen.writer import Loop, Position, Writer, volume
from benday.backends.cpu.cores import SHORTEST_INT16_SIDE, rounding_core
from benday.backends.cpu.product import LOW_PRECISION_FORMATS, TILE_COLUMNS, ProductNest, Span
from benday.backends.cpu.tuning import Blocks, Tuning
from benday.base.sizes import ceil_divide, even_block
from benday.ir.nodes import PackedProduct, PackMatrix
from benday.ir.types import INT16, DType, widened
from benday.ops.control_flow.packed_matrices import PACKED_ROOM, PACKED_RUN

#: A task of fewer multiply-adds takes less time than handing it to another thread.
SMALLEST_TASK = 1 << 17


def _core(node: PackMatrix | PackedProduct, depth: int, tuning: Tuning) -> DType:
    if node.rounds and tuning.low_precision:
        return rounding_core(tuning, suits_int16=min(node.rows, depth) >= SHORTEST_INT16_SIDE // 2)
    return widened(node.write.value.dtype)


def _depth_block(depth: int, blocks: Blocks) -> int:
    return even_block(depth, blocks.depth, PACKED_RUN)


def _block_start(writer: Writer, first_depth: Expression, columns: int) -> Expression:
    """Return where the block that begins at `first_depth` lies in the packed matrix."""
    return first_depth * writer.argument(columns // PACKED_RUN * PACKED_ROOM)


def pack_matrix(writer: Writer, node: PackMatrix, tuning: Tuning) -> Procedure:
    """Build the kernel that packs a matrix, with a task for each block of its depth."""
    matrix = node.reads[0]
    (depth, columns), (depth_stride, column_stride) = matrix.shape, matrix.strides
    core, block = _core(node, depth, tuning), _depth_block(depth, tuning.blocks)
    top: list[Statement] = []
    body, unit = writer.share(top, ceil_divide(depth, block), block * columns)
    first_depth, deep = writer.block_of(body, unit, depth, block)
    form = LOW_PRECISION_FORMATS.get(matrix.value.dtype, 0)
    layout = writer.table([form, 1, 1, columns, column_stride, depth, depth_stride])
    source, count = Address(writer.operand(matrix), ZERO), writer.argument(columns)
    packed = Address(writer.operand(node.write), _block_start(writer, first_depth, columns))
    body.append(Call("pack", core, [source, layout, count, first_depth, deep, packed]))
    if core == INT16:
        body.append(Call("complete", core, [packed, count, deep]))
    return writer.finish(top)


class PackedNest(ProductNest):
    """Builds a product whose right operand is packed already."""

    def _choose_columns(self, of_left: list[Loop], of_right: list[Loop]) -> Loop:
        """Return the loop over neighbouring columns. Fusion may have cut the matrix's columns into groups."""
        return min(of_right, key=lambda loop: loop.strides[self.product.reads[1]])

    def _choose_core(self, tuning: Tuning) -> DType:
        assert isinstance(self.product, PackedProduct)
        return _core(self.product, volume(self.depth), tuning)

    def _choose_blocks(self, threads: int) -> None:
        """Give each thread the same columns in every iteration, so that they stay in its cache."""
        rows, columns, depth = volume(self.rows), self.columns.extent, volume(self.depth)
        self.depth_block, self.row_block = _depth_block(depth, self.blocks), rows
        tasks = min(ceil_divide(threads, volume(self.batch)), ceil_divide(rows * columns * depth, SMALLEST_TASK))
        self.column_block = even_block(columns, min(ceil_divide(columns, tasks), self.blocks.widest), TILE_COLUMNS)

    def _packed_right(
        self, body: list[Statement], position: Position, columns: Span, depth: Span
    ) -> tuple[Address, Expression]:
        writer, groups = self.writer, [loop for loop in self.batch if loop.strides[self.right]]
        first_column = columns[0]
        for loop in groups:
            first_column += position[loop] * writer.argument(loop.strides[self.right])
        start = _block_start(writer, depth[0], volume([*groups, self.columns]))
        return Address(writer.operand(self.product.reads[2]), start), first_column
