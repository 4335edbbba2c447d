"""What the builders of all kinds of kernel share: names, operands, indices and the split into tasks."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from benday.backends.codegen.syntax import (
    TASK,
    ZERO,
    Apply,
    Declare,
    Expression,
    For,
    Let,
    Memory,
    Number,
    Procedure,
    Statement,
    Store,
    Variable,
    load,
)
from benday.base.sizes import ceil_divide, even_block, round_up
from benday.ir.access import Access, Value, collapse
from benday.ir.nodes import COPY, Map, Node, Take
from benday.ir.types import DType, widened

#: A task is worth handing to another thread once it has about this many simple operations.
TASK_WORK = 1 << 16
ALIGNMENT = 64  # of each array in scratch memory


@dataclass(eq=False, slots=True)
class Loop:
    """One or more axes of a domain that every access walks as a single run."""

    extent: int
    strides: dict[Access, int]


Position = dict[Loop, Expression]


def join_axes(domain: Sequence[int], axes: Sequence[int], accesses: Sequence[Access]) -> list[Loop]:
    """The fewest loops that walk `axes` in that order."""
    strides = [[access.strides[axis] for axis in axes] for access in accesses]
    extents, joined = collapse([domain[axis] for axis in axes], strides)
    return [
        Loop(extent, {access: run[level] for access, run in zip(accesses, joined, strict=True)})
        for level, extent in enumerate(extents)
    ]


def memory_order(axes: Collection[int], accesses: Sequence[Access]) -> list[int]:
    """`axes`, outermost first, as the largest of the accesses lay them out."""
    ranked = sorted((access for access in accesses if access.in_memory), key=lambda access: -access.footprint)
    return sorted(axes, key=lambda axis: [-abs(access.strides[axis]) or -math.inf for access in ranked])


def volume(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent for loop in loops)


def offset_at(access: Access, position: Position) -> Expression:
    index: Expression = ZERO
    for loop, counter in position.items():
        index = index + counter * loop.strides[access]
    return index


class Writer:
    """Collects the pieces of one procedure. Its names are numbered, so equal kernels print as equal text."""

    def __init__(self) -> None:
        self.operands: dict[Access, Memory] = {}
        self.declarations: list[Statement] = []
        self.scratch_bytes = 0
        self.tasks = 1
        self._names = 0

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def counter(self) -> Variable:
        return Variable(self.name("n"))

    def let(self, body: list[Statement], value: Expression) -> Expression:
        if isinstance(value, Number | Variable):
            return value
        variable = Variable(self.name("v"), value.dtype)
        body.append(Let(variable, value))
        return variable

    def operand(self, access: Access) -> Memory:
        """The pointer to the access's first element. The offset stays out of the text, so that layers share code."""
        if access not in self.operands:
            self.operands[access] = Memory(f"p{len(self.operands)}", access.value.dtype)
        return self.operands[access]

    def local(self, dtype: DType, size: int) -> Memory:
        memory = Memory(self.name("a"), widened(dtype))
        self.declarations.append(Declare(memory, size))
        return memory

    def scratch(self, dtype: DType, size: int) -> Memory:
        memory = Memory(self.name("s"), widened(dtype))
        self.declarations.append(Declare(memory, size, "scratch", self.scratch_bytes))
        self.scratch_bytes += round_up(size * memory.dtype.itemsize, ALIGNMENT)
        return memory

    def read(self, access: Access, index: Expression) -> Expression:
        value = access.value
        if value.kind == "literal":
            return Number(value.literal, value.dtype)
        if value.kind == "index":
            return Apply(COPY, (index + access.offset,), value.dtype)
        return load(self.operand(access), index)

    def unravel(self, body: list[Statement], flat: Expression, loops: Sequence[Loop]) -> Position:
        """The counters of `loops` at the `flat`-th point of their nest."""
        position: Position = {}
        for level, loop in enumerate(loops):
            quotient = flat // volume(loops[level + 1 :])
            position[loop] = self.let(body, quotient % loop.extent if level else quotient)
        return position

    def nest(self, body: list[Statement], loops: Sequence[Loop], position: Position) -> list[Statement]:
        """Open `loops` at the end of `body`, add their counters to `position`, and return the innermost body."""
        for loop in loops:
            position[loop] = counter = self.counter()
            inner: list[Statement] = []
            body.append(For(counter, 0, loop.extent, inner))
            body = inner
        return body

    def share(self, body: list[Statement], units: int, work_each: int) -> tuple[list[Statement], Expression]:
        """Split independent units of work into tasks. Returns the body that does one unit, and its number."""
        each = even_block(units, max(1, TASK_WORK // max(1, work_each)))
        self.tasks = ceil_divide(units, each)
        if each == 1:
            return body, TASK if units > 1 else ZERO
        unit = self.counter()
        inner: list[Statement] = []
        body.append(For(unit, TASK * each, (TASK * each + each).at_most(units), inner))
        return inner, unit

    def finish(self, body: list[Statement]) -> Procedure:
        return Procedure(list(self.operands.values()), [*self.declarations, *body], self.tasks, self.scratch_bytes)


class Point:
    """Computes the values of `Map` and `Take` nodes at one position, each once and on demand."""

    def __init__(
        self,
        writer: Writer,
        producers: dict[Value, Node],
        position: Position,
        body: list[Statement],
        hoist: tuple[Loop, list[Statement]] | None = None,
    ) -> None:
        self.writer, self.producers, self.position, self.body = writer, producers, position, body
        self.hoist = hoist  # the innermost loop, and where loads that do not move along it go
        self.known: dict[Value, Expression] = {}
        self._loaded: dict[Access, Expression] = {}

    def get(self, access: Access) -> Expression:
        if access.value in self.producers:
            if access.value not in self.known:
                self.known[access.value] = self.writer.let(self.body, self._compute(self.producers[access.value]))
            return self.known[access.value]
        if access not in self._loaded:
            body = self.hoist[1] if self.hoist and not self.hoist[0].strides[access] else self.body
            self._loaded[access] = self.writer.let(body, self.writer.read(access, offset_at(access, self.position)))
        return self._loaded[access]

    def _compute(self, node: Node) -> Expression:
        if isinstance(node, Take):
            table, index = node.reads
            entry = self.writer.read(table, offset_at(table, self.position) + self.get(index) * table.strides[-1])
            return Apply(COPY, (entry,), node.write.value.dtype)
        assert isinstance(node, Map)
        return Apply(node.function, tuple(map(self.get, node.reads)), node.write.value.dtype)

    def store(self, writes: Sequence[Access]) -> None:
        """All loads come before the first store, which is what lets a write take the place of a read."""
        results = [self.get(write) for write in writes]
        for write, result in zip(writes, results, strict=True):
            self.body.append(Store(self.writer.operand(write), offset_at(write, self.position), result))


def outside_accesses(nodes: Sequence[Node], stored: Sequence[Access]) -> list[Access]:
    """The accesses through which a group of nodes meets the rest of the plan, writes first."""
    inside = {node.write.value for node in nodes}
    reads = [access for node in nodes for access in node.reads if access.value not in inside]
    return list(dict.fromkeys([*stored, *reads]))


def work_of(nodes: Sequence[Node]) -> int:
    return sum(node.function.cost if isinstance(node, Map) else 1 for node in nodes) + 2
