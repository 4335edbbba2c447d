"""The kernels whose results depend on an order: checks, scatters and running totals. None uses an atomic on a float."""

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
    when,
)
from benday.base.sizes import ceil_divide
from benday.ir.nodes import COPY, Check, FusedKernel, ScatterNode
from benday.ir.types import BOOL, FLOAT64, INT64, widened
from benday.ops.arrays.elementwise import TABLE

#: A scatter's thread loads so many updates at once, so that it waits for memory once for all of them.
UPDATES_AT_ONCE = 8
SHORTEST_PIECE = 8


def check_kernel(node: Check) -> Kernel:
    """Build a check's kernel. Each thread reports its first fault, and the gate keeps the first of those."""
    (read,), write, writer = node.reads, node.write, GridWriter()
    loops = join_axes(read.shape, range(len(read.shape)), [read, write])
    writer.tasks = ceil_divide(min(read.size, CHECKING_THREADS), THREADS)
    flat, body = writer.counter(), list[Statement]()
    position = writer.unravel(body, flat, loops)
    element = writer.let(body, writer.read(read, writer.offset(read, position)))
    failing = Do("return given.gate.fail({0}, {1})", [flat, Apply(COPY, (element,), FLOAT64)])
    body.append(When(Apply(node.fails, (element,), BOOL), [failing]))
    result = Apply(node.function, (element,), write.value.dtype)
    body.append(Store(writer.operand(write), writer.offset(write, position), result))
    return writer.kernel([For(flat, TASK * THREADS + THREAD, writer.argument(read.size), body, CHECKING_THREADS)])


def scatter_kernel(node: ScatterNode) -> Kernel:
    """Build a scatter's kernel.

    A thread owns the places whose index leaves its remainder, and goes through all indices in order.
    It keeps the last place's value in a register, since one index, such as that of padding, often comes many times.
    """
    (_, index, update), target, writer = node.reads, node.write, GridWriter()
    order, accesses = memory_order(range(len(update.shape)), [update]), [target, index, update]
    parallel = join_axes(update.shape, [axis for axis in order if target.strides[axis]], accesses)
    sequential = join_axes(update.shape, [axis for axis in order if not target.strides[axis]], accesses)
    wanted = min(target.shape[-1], volume(sequential) // UPDATES_AT_ONCE, BUSY_THREADS // 2 // volume(parallel))
    owners, top = Loop(power_of_two(wanted, 1, BUSY_THREADS), {}), list[Statement]()
    body, position = writer.each_thread(top, [owners, *parallel])
    owner, mask, count = position.pop(owners), writer.argument(owners.extent - 1), writer.argument(volume(sequential))
    memory, start, stride = writer.operand(target), writer.offset(target, position), writer.argument(target.strides[-1])
    chosen, updates = writer.local(INT64, UPDATES_AT_ONCE), writer.local(update.value.dtype, UPDATES_AT_ONCE)
    last, held = writer.local(INT64, 1), writer.local(memory.dtype, 1)
    first, lane, turn = writer.counter(), writer.counter(), list[Statement]()
    place, own = start + load(last, ZERO) * stride, load(chosen, lane)

    def each_lane() -> list[Statement]:
        turn.append(For(lane, 0, UPDATES_AT_ONCE, inner := list[Statement](), unrolled=UPDATES_AT_ONCE))
        return inner

    def put_back(body: list[Statement]) -> None:
        when(body, "{0} >= 0", load(last, ZERO)).append(Store(memory, place, load(held, ZERO)))

    inner = each_lane()
    here = position | writer.unravel(inner, writer.let(inner, (first + lane).at_most(count - 1)), sequential)
    found = writer.let(inner, writer.read(index, writer.offset(index, here)))
    inner.append(
        Store(
            chosen,
            lane,
            calculated("{0} < {1} && ({2} & {3}) == {4} ? {2} : -1", first + lane, count, found, mask, owner),
        )
    )

    inner = when(each_lane(), "{0} >= 0", own)
    here = position | writer.unravel(inner, first + lane, sequential)
    inner.append(Store(updates, lane, writer.read(update, writer.offset(update, here))))

    inner = when(each_lane(), "{0} >= 0", own)
    put_back(moving := when(inner, "{0} != {1}", own, load(last, ZERO)))
    moving += [Store(last, ZERO, own), Store(held, ZERO, load(memory, place))]
    inner.append(Store(held, ZERO, Apply(node.function, (load(held, ZERO), load(updates, lane)), memory.dtype)))

    body += [Store(last, ZERO, Number(-1)), For(first, 0, count, turn, UPDATES_AT_ONCE)]
    put_back(body)
    return writer.kernel(top)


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
