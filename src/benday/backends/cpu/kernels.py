"""From the nodes of one kernel to its procedure."""

from collections.abc import Sequence

from benday.backends.codegen.groups import vector_loop
from benday.backends.codegen.syntax import (
    ZERO,
    Apply,
    Expression,
    Fail,
    For,
    Number,
    Procedure,
    Statement,
    Store,
    When,
    load,
)
from benday.backends.codegen.writer import Loop, Position, Writer, join_axes, memory_order, volume
from benday.backends.cpu.blas import blas_product
from benday.backends.cpu.cached_attention import cached_attention
from benday.backends.cpu.fused import FusedNest
from benday.backends.cpu.gemv import GemvNest
from benday.backends.cpu.int8_product import Int8Nest, rounds_activations
from benday.backends.cpu.packed import PackedNest, pack_matrix
from benday.backends.cpu.product import ProductNest
from benday.backends.cpu.tuning import Tuning
from benday.base.sizes import ceil_divide, even_block
from benday.ir.access import Access
from benday.ir.matrices import for_library
from benday.ir.nodes import (
    COPY,
    CachedAttentionNode,
    Check,
    Contraction,
    Function,
    Node,
    PackedProduct,
    PackMatrix,
    ScatterNode,
    WinogradTransform,
)
from benday.ir.target import Target
from benday.ir.types import BOOL, FLOAT64, widened

SCATTER_BLOCK = 256
WINOGRAD_BLOCK = 512


def build_procedure(
    nodes: Sequence[Node], stored: Sequence[Access], tuning: Tuning, target: Target | None = None
) -> tuple[Procedure, list[Access]]:
    """Return the kernel's procedure, and the access that each of its operands points at.

    `target` says which products go to a BLAS. One that has an epilogue does not, even if in-placing has since given its
    operands a layout that the library could read.
    """
    writer = Writer()
    first = nodes[0]
    if isinstance(first, Check):
        procedure = _check(writer, first)
    elif isinstance(first, ScatterNode):
        procedure = _scatter(writer, first)
    elif isinstance(first, WinogradTransform):
        procedure = _winograd_transform(writer, first)
    elif isinstance(first, CachedAttentionNode):
        procedure = cached_attention(writer, first, tuning.threads)
    elif target and len(nodes) == 1 and (matrices := for_library(first, target)):
        procedure = blas_product(writer, matrices)
    elif rounds_activations(nodes):
        procedure = Int8Nest(writer, nodes, stored, tuning).build()
    elif isinstance(first, PackMatrix):
        procedure = pack_matrix(writer, first, tuning)
    elif any(isinstance(node, PackedProduct) for node in nodes):
        procedure = PackedNest(writer, nodes, stored, tuning).build()
    elif any(isinstance(node, Contraction) for node in nodes):
        procedure = (GemvNest if tuning.has_gemv else ProductNest)(writer, nodes, stored, tuning).build()
    else:
        procedure = FusedNest(writer, nodes, stored, tuning.blocks).build()
    return procedure, list(writer.operands)


def _check(writer: Writer, node: Check) -> Procedure:
    """Build a check's kernel. It is one task in row-major order, so that the fault reported is the first."""
    read, write = node.reads[0], node.write
    loops = join_axes(read.shape, range(len(read.shape)), [read, write])
    top: list[Statement] = []
    position: Position = {}
    body = writer.nest(top, loops, position)
    element = writer.let(body, writer.read(read, writer.offset(read, position)))
    flat: Expression = ZERO
    for loop in loops:
        flat = flat * writer.argument(loop.extent) + position[loop]
    body.append(When(Apply(node.fails, (element,), BOOL), [Fail(flat, Apply(COPY, (element,), FLOAT64))]))
    result = Apply(node.function, (element,), write.value.dtype)
    body.append(Store(writer.operand(write), writer.offset(write, position), result))
    return writer.finish(top)


def _scatter(writer: Writer, node: ScatterNode) -> Procedure:
    """Build a scatter's kernel.

    Tasks split only the axes along which the target moves, so no two of them meet and the order of sums is fixed.
    """
    _, index, update = node.reads
    target = node.write
    order = memory_order(range(len(update.shape)), [update])
    accesses = [target, index, update]
    parallel = join_axes(update.shape, [axis for axis in order if target.strides[axis]], accesses)
    sequential = join_axes(update.shape, [axis for axis in order if not target.strides[axis]], accesses)
    vector = (
        parallel.pop() if parallel and abs(parallel[-1].strides[target]) == 1 else Loop(1, dict.fromkeys(accesses, 0))
    )
    vector.is_vector, blocks = True, Loop(ceil_divide(vector.extent, SCATTER_BLOCK), {})

    top: list[Statement] = []
    body, unit = writer.share(
        top, volume(parallel) * blocks.extent, 4 * volume(sequential) * min(vector.extent, SCATTER_BLOCK)
    )
    position = writer.unravel(body, unit, [*parallel, blocks])
    first, count = writer.block_of(body, position.pop(blocks), vector.extent, SCATTER_BLOCK)
    body = writer.nest(body, sequential, position)
    lane = writer.counter()
    position[vector] = first + lane
    inner: list[Statement] = []
    fixed = {loop: counter for loop, counter in position.items() if loop.strides[index]}
    chosen = writer.let(inner if vector in fixed else body, writer.read(index, writer.offset(index, fixed)))
    place = writer.let(inner, writer.offset(target, position) + chosen * writer.argument(target.strides[-1]))
    memory = writer.operand(target)
    operands = (load(memory, place), writer.read(update, writer.offset(update, position)))
    inner.append(Store(memory, place, Apply(node.function, operands, memory.dtype)))
    body.append(For(lane, 0, count, inner, vector=True))
    return writer.finish(top)


def _winograd_transform(writer: Writer, node: WinogradTransform) -> Procedure:
    """Build the kernel of a Winograd transform."""
    read, write = node.reads[0], node.write
    dtype, size = widened(write.value.dtype), len(node.matrix[0])
    loops = join_axes(read.shape, memory_order(range(len(read.shape) - 2), [write, read]), [read, write])
    vector = vector_loop(loops)
    loops.remove(vector)
    vector.is_vector = True
    width = min(vector.extent, even_block(vector.extent, WINOGRAD_BLOCK, 16))
    blocks = Loop(ceil_divide(vector.extent, width), {})
    top: list[Statement] = []
    body, unit = writer.share(top, volume(loops) * blocks.extent, width * size**3)
    position = writer.unravel(body, unit, [*loops, blocks])
    (first, count), lane = writer.block_of(body, position.pop(blocks), vector.extent, width), writer.counter()
    position[vector] = first + lane
    inner: list[Statement] = []

    def place(access: Access, row: int, column: int) -> Expression:
        """Return the index of a tile's element.

        Its strides stay in the text, since the indices of a whole tile would not fit in the registers.
        """
        return writer.offset(access, position) + (row * access.strides[-2] + column * access.strides[-1])

    def mixed(factors: Sequence[float], terms: Sequence[Expression]) -> Expression:
        pairs = [(Number(factor, dtype), term) for factor, term in zip(factors, terms, strict=True) if factor]
        template = " + ".join(f"{{{2 * i}}} * {{{2 * i + 1}}}" for i in range(len(pairs)))
        return writer.let(
            inner, Apply(Function(template), tuple(expression for pair in pairs for expression in pair), dtype)
        )

    halves = []
    for column in range(size):
        terms = [writer.let(inner, writer.read(read, place(read, row, column))) for row in range(size)]
        halves.append([mixed(factors, terms) for factors in node.matrix])
    for row, half in enumerate(zip(*halves, strict=True)):
        for column, factors in enumerate(node.matrix):
            inner.append(Store(writer.operand(write), place(write, row, column), mixed(factors, half)))

    # Across a stride, a compiler's vector form of so many loads runs to hundreds of kilobytes.
    is_contiguous = all(abs(stride) <= 1 for stride in vector.strides.values())
    body.append(For(lane, 0, count, inner, vector=is_contiguous))
    return writer.finish(top)
