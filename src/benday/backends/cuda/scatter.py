"""The kernels of a scatter, such as an embedding's gradient. They use no atomics, so sums have a fixed order.

The indices are sorted first. The updates of one place then follow each other, and one thread takes them all.
"""

from benday.backends.codegen.syntax import (
    ZERO,
    Address,
    Apply,
    Do,
    Expression,
    For,
    Lambda,
    Statement,
    Store,
    Variable,
    load,
)
from benday.backends.codegen.writer import Loop, Position, join_axes, memory_order, volume
from benday.backends.cuda.writer import GridWriter, Kernel, Workshop
from benday.ir.access import Access
from benday.ir.nodes import COPY, ScatterNode
from benday.ir.types import INT64

#: As in native/scatter.cuh: one pass of the sort merges so many runs.
MERGED_RUNS = 32
#: So few updates for each row of the target are not worth sorting.
MOST_UNSORTED = 8


def scatter_kernels(workshop: Workshop, node: ScatterNode) -> list[Kernel]:
    return _Scatter(workshop, node).build()


class _Scatter:
    """Builds a scatter's kernels.

    The target moves along the `parallel` loops, and the indices along the `sequential` ones choose among its places.
    Each point of the parallel loops along which the indices move too has a list of its own to sort.
    """

    def __init__(self, workshop: Workshop, node: ScatterNode) -> None:
        self.workshop, self.function = workshop, node.function
        (_, self.index, self.update), self.target = node.reads, node.write
        shape, accesses = self.update.shape, [self.target, self.index, self.update]
        order = memory_order(range(len(shape)), [self.update])
        self.parallel = join_axes(shape, [axis for axis in order if self.target.strides[axis]], accesses)
        self.sequential = join_axes(shape, [axis for axis in order if not self.target.strides[axis]], accesses)
        self.lists = [loop for loop in self.parallel if loop.strides[self.index]]
        self.count = volume(self.sequential)

    def build(self) -> list[Kernel]:
        if self.count <= MOST_UNSORTED:
            return [self._in_order()]
        size = volume(self.lists) * self.count
        keys, spare = (Access.dense(self.workshop.scratch_value(INT64, size), (size,)) for _ in range(2))
        kernels, run = [self._merging(None, keys, 1)], MERGED_RUNS
        while run < self.count:
            kernels.append(self._merging(keys, spare, run))
            keys, spare, run = spare, keys, run * MERGED_RUNS
        return [*kernels, self._by_place(keys)]

    def _read(
        self, writer: GridWriter, access: Access, position: Position, number: Expression, body: list[Statement]
    ) -> Expression:
        """Return the index or the update of that number, at a position of the parallel loops."""
        return writer.read(access, writer.offset(access, position | writer.unravel(body, number, self.sequential)))

    def _place(self, writer: GridWriter, position: Position, index: Expression) -> Expression:
        return writer.offset(self.target, position) + index * writer.argument(self.target.strides[-1])

    def _first_key(self, writer: GridWriter, position: Position) -> Expression:
        """Return where the keys of a position's list begin."""
        number: Expression = ZERO
        for loop in self.lists:
            number = number * writer.argument(loop.extent) + position[loop]
        return number * writer.argument(self.count)

    def _in_order(self) -> Kernel:
        """Build the kernel in which a thread goes through all updates of its row."""
        writer, top, turn = GridWriter(), list[Statement](), list[Statement]()
        body, position = writer.each_thread(top, self.parallel)
        number, memory = writer.counter(), writer.operand(self.target)
        index, update = (self._read(writer, access, position, number, turn) for access in (self.index, self.update))
        place = writer.let(turn, self._place(writer, position, index))
        turn.append(Store(memory, place, Apply(self.function, (load(memory, place), update), memory.dtype)))
        body.append(For(number, 0, writer.argument(self.count), turn))
        return writer.kernel(top)

    def _merging(self, source: Access | None, merged: Access, run: int) -> Kernel:
        """Build a pass of the sort, which merges runs of that length. A key is `index * count + number`."""
        writer, top, keys = GridWriter(), list[Statement](), Loop(self.count, {})
        body, position = writer.each_thread(top, [*self.lists, keys])
        own, first, count = position.pop(keys), self._first_key(writer, position), writer.argument(self.count)
        number, inner = writer.counter(), list[Statement]()
        if source:
            key: Expression = load(writer.operand(source), first + number)
        else:
            key = Apply(COPY, (self._read(writer, self.index, position, number, inner),), INT64) * count + number
        arguments = [
            own,
            writer.argument(run),
            count,
            Lambda([number], inner, key),
            Address(writer.operand(merged), first),
        ]
        body.append(Do("merge_runs({0}, {1}, {2}, {3}, {4})", arguments))
        writer.headers = ["scatter.cuh"]
        return writer.kernel(top)

    def _by_place(self, keys: Access) -> Kernel:
        """Build the kernel with a thread for each sorted key, of which the first of each place does the work."""
        writer, top, slots = GridWriter(), list[Statement](), Loop(self.count, {})
        body, position = writer.each_thread(top, [slots, *self.parallel])
        slot, memory = position.pop(slots), writer.operand(self.target)
        index, number, inner = writer.counter(), writer.counter(), list[Statement]()
        held, update = Variable("held", memory.dtype), Variable("update", self.update.value.dtype)
        place = self._place(writer, position, index)
        arguments = [
            Address(writer.operand(keys), self._first_key(writer, position)),
            slot,
            writer.argument(self.count),
            Lambda([index], [], load(memory, place)),
            Lambda([number], inner, self._read(writer, self.update, position, number, inner)),
            Lambda([held, update], [], Apply(self.function, (held, update), memory.dtype)),
            Lambda([index, held], [Store(memory, place, held)]),
        ]
        body.append(Do("update_place({0}, {1}, {2}, {3}, {4}, {5}, {6})", arguments))
        writer.headers = ["scatter.cuh"]
        return writer.kernel(top)
