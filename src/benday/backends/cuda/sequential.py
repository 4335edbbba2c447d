"""The kernels whose results depend on an order: checks and running totals."""

from benday.backends.codegen.c_source import stored_type
from benday.backends.codegen.syntax import TASK, ZERO, Apply, Do, Expression, For, Number, Statement, Store, When, load
from benday.backends.codegen.writer import Loop, join_axes, memory_order, volume
from benday.backends.cuda.writer import (
    BUSY_THREADS,
    CHECKING_THREADS,
    THREAD,
    THREADS,
    GridWriter,
    Kernel,
    calculated,
    power_of_two,
)
from benday.base.sizes import ceil_divide
from benday.ir.nodes import COPY, Check, FusedKernel
from benday.ir.types import BOOL, FLOAT64, widened
from benday.ops.arrays.elementwise import TABLE

SHORTEST_PIECE = 8


def check_kernel(node: Check) -> Kernel:
    """Build a check's kernel. Each thread reports its first fault, and the gate keeps the first of those."""
    (read,), write, writer = node.reads, node.write, GridWriter()
    loops = join_axes(read.shape, range(len(read.shape)), [read, write])
    writer.tasks = ceil_divide(min(read.size, CHECKING_THREADS), THREADS)
    flat, body = writer.counter(), list[Statement]()
    position = writer.unravel(body, flat, loops)
    element = writer.let(body, writer.read(read, writer.offset(read, position)))
    failing = Do("return gate.fail({0}, {1})", [flat, Apply(COPY, (element,), FLOAT64)])
    body.append(When(Apply(node.fails, (element,), BOOL), [failing]))
    result = Apply(node.function, (element,), write.value.dtype)
    body.append(Store(writer.operand(write), writer.offset(write, position), result))
    return writer.kernel([For(flat, TASK * THREADS + THREAD, writer.argument(read.size), body, CHECKING_THREADS)])


def total_kernel(node: FusedKernel) -> Kernel:
    """Build the kernel of a running total.

    Each thread of a team totals a chunk of the row. It then goes through that again, from the total of the chunks
    before it.
    """
    (read,), write, writer, axis = node.reads, node.write, GridWriter(), node.op.attributes["axis"]
    dtype, length, accesses = widened(write.value.dtype), read.shape[axis], [read, write]
    rows = join_axes(
        read.shape,
        [other_axis for other_axis in memory_order(range(len(read.shape)), accesses) if other_axis != axis],
        accesses,
    )
    along = Loop(length, {access: access.strides[axis] for access in accesses})
    team = power_of_two(min(length // SHORTEST_PIECE, BUSY_THREADS // volume(rows)), 1, THREADS)
    top, chunk, total = list[Statement](), writer.argument(ceil_divide(length, team)), writer.local(dtype, 1)
    position, member, has_row = writer.each_team(top, rows, team)
    position[along] = step = writer.counter()
    first, end = member * chunk, writer.let(top, has_row * (member * chunk + chunk).at_most(writer.argument(length)))

    def adding(term: Expression) -> Store:
        return Store(
            total, ZERO, Apply(TABLE[node.op.attributes["combine"]].function(dtype), (load(total, ZERO), term), dtype)
        )

    reset, other = Store(total, ZERO, Number(node.op.attributes["start"], dtype)), writer.counter()
    element, totals = writer.read(read, writer.offset(read, position)), f"(({stored_type(dtype)} *)shared)[{{0}}]"
    writer.shared_bytes = THREADS * dtype.itemsize
    top += [
        reset,
        For(step, first, end, [adding(element)]),
        Do(totals + " = {1}", [THREAD, load(total, ZERO)]),
        Do("__syncthreads()"),
        reset,
        For(other, THREAD - member, THREAD, [adding(calculated(totals, other, dtype=dtype))]),
        For(
            step,
            first,
            end,
            [adding(element), Store(writer.operand(write), writer.offset(write, position), load(total, ZERO))],
        ),
    ]
    return writer.kernel(top)
