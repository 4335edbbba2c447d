"""What the builders of all kinds of kernel share: names, operands, indices and the split into tasks.

Extents, strides and most numbers reach a kernel as arguments, so that one source serves every batch size and length.
Only what its innermost loop gains from stays in the text.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from benday.backends.codegen.syntax import (
    ARGUMENTS,
    TASK,
    ZERO,
    Address,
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
from benday.ir.nodes import COPY, Function, GatherNode, Map, Node
from benday.ir.types import INT64, DType, is_float, widened

#: A task is worth handing to another thread once it has about this many simple operations.
TASK_WORK = 1 << 16
ALIGNMENT = 64  # of each array in scratch memory
#: A vector loop that is no longer, or a stride along one that is no larger, is written as a number.
LARGEST_LITERAL = 4
#: The text says when a vector loop is a whole number of these, so that the compiler writes no code for a remainder.
LANES = 16
#: Compilers simplify arithmetic with these.
PLAIN_NUMBERS = (0, 1, -1, 0.5, 2)
LARGEST_PLAIN_INTEGER = 1 << 16  # but for powers of two. A larger one is usually a hash, which differs by layer.
FROM_BITS, QUOTIENT, DIVIDE = (
    Function("bits_to_float64({0})"),
    Function("quotient({0}, {1}, {2})"),
    Function("{0} / {1}"),
)


@dataclass(eq=False, slots=True)
class Loop:
    """One or more axes of a domain that every access walks as a single run."""

    extent: int
    strides: dict[Access, int]
    is_vector: bool = False
    is_written_out: bool = False  # so many times that its strides are best in the text too


Position = dict[Loop, Expression]


def join_axes(domain: Sequence[int], axes: Sequence[int], accesses: Sequence[Access]) -> list[Loop]:
    """Return the fewest loops that walk `axes` in that order."""
    strides = [[access.strides[axis] for axis in axes] for access in accesses]
    extents, joined = collapse([domain[axis] for axis in axes], strides)
    return [
        Loop(extent, {access: run[level] for access, run in zip(accesses, joined, strict=True)})
        for level, extent in enumerate(extents)
    ]


def memory_order(axes: Collection[int], accesses: Sequence[Access]) -> list[int]:
    """Return `axes`, outermost first, as the largest of the accesses lay them out."""
    ranked = sorted((access for access in accesses if access.in_memory), key=lambda access: -access.footprint)
    return sorted(axes, key=lambda axis: [-abs(access.strides[axis]) or -math.inf for access in ranked])


def lanes_for(loop: Loop) -> int:
    """Return a limit on the vector length of a loop, or 0 for none.

    Compilers fill a whole vector with the narrowest type. With bytes, a short loop would be all scalar remainder.
    """
    has_bytes = any(
        access.in_memory and access.value.dtype.itemsize == 1 and step for access, step in loop.strides.items()
    )
    return LANES if has_bytes and LANES <= loop.extent < 2 * LANES else 0


def volume(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent for loop in loops)


class Writer:
    """Collects the parts of one procedure. Its names are numbered, so equal kernels print as equal text."""

    def __init__(self) -> None:
        self.operands: dict[Access, Memory] = {}
        self.arguments: list[int] = []
        self.declarations: list[Statement] = []
        self._strides: dict[tuple[Loop, Access], Expression] = {}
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

    def table(self, words: Iterable[int]) -> Address:
        start = len(self.arguments)
        self.arguments += (word - 2**64 * (word >= 2**63) for word in words)
        return Address(ARGUMENTS, Number(start))

    def argument(self, number: int) -> Expression:
        """Pass `number` to the kernel as a new argument, and return its variable.

        Equal numbers are still two arguments, or the text would depend on a coincidence.
        """
        return self.let(self.declarations, load(ARGUMENTS, self.table([number]).index))

    def run_length(self, extent: int) -> Expression:
        """Return an expression for the length of a whole vector loop."""
        if extent <= LARGEST_LITERAL:
            return Number(extent)
        return self.argument(extent) if extent % LANES else self.argument(extent // LANES) * LANES

    def block_of(
        self, body: list[Statement], block: Expression, extent: int, width: int, is_flat: bool = False
    ) -> tuple[Expression, Expression]:
        """Return the first element and the length of one block of a vector loop.

        If the loop `is_flat`, with no other loop beside it, its one remainder is not worth a second source.
        """
        if extent <= min(LARGEST_LITERAL, width):
            return ZERO, Number(extent)
        unit = 1 if is_flat or extent % LANES or width % LANES else LANES
        total_units, block_units = self.argument(extent // unit), self.argument(width // unit)
        first = self.let(body, block * block_units)
        return self.let(body, first * unit), self.let(body, (total_units - first).at_most(block_units) * unit)

    def offset(self, access: Access, position: Position) -> Expression:
        index: Expression = ZERO
        for loop, counter in position.items():
            stride = loop.strides[access]
            is_literal = loop.is_written_out or abs(stride) <= (LARGEST_LITERAL if loop.is_vector else 1)
            if not is_literal and (loop, access) not in self._strides:
                self._strides[loop, access] = self.argument(stride)
            index = index + counter * (stride if is_literal else self._strides[loop, access])
        return index

    def operand(self, access: Access) -> Memory:
        """Return the pointer to the access's first element.

        The offset stays out of the text, so that layers share code.
        """
        if access not in self.operands:
            self.operands[access] = Memory(f"p{len(self.operands)}", access.value.dtype)
        return self.operands[access]

    def local(self, dtype: DType, size: int) -> Memory:
        memory = Memory(self.name("a"), widened(dtype))
        self.declarations.append(Declare(memory, size))
        return memory

    def scratch(self, dtype: DType, size: int) -> Memory:
        memory = Memory(self.name("s"), widened(dtype))
        self.declarations.append(Declare(memory, offset=self.argument(self.scratch_bytes)))
        self.scratch_bytes += round_up(size * memory.dtype.itemsize, ALIGNMENT)
        return memory

    def read(self, access: Access, index: Expression) -> Expression:
        value = access.value
        if value.kind == "index":
            return Apply(COPY, (index + (self.argument(access.offset) if access.offset else 0),), value.dtype)
        if value.kind == "memory":
            return load(self.operand(access), index)
        return self.literal(value.literal, value.dtype)

    def literal(self, number: float, dtype: DType) -> Expression:
        if is_float(dtype) and number not in PLAIN_NUMBERS and math.isfinite(number):
            bits = self.argument(np.float64(number).view(INT64).item())
            return self.let(self.declarations, Apply(FROM_BITS, (bits,), dtype))
        if not is_float(dtype) and number > LARGEST_PLAIN_INTEGER and int(number).bit_count() > 1:
            return self.let(self.declarations, Apply(COPY, (self.argument(int(number)),), dtype))
        return Number(number, dtype)

    def unravel(self, body: list[Statement], flat: Expression, loops: Sequence[Loop]) -> Position:
        """Return the counters of `loops` at the `flat`-th point of their nest."""
        counters = []
        for loop in reversed(loops[1:]):
            extent, reciprocal = self.argument(loop.extent), ceil_divide(2**63, loop.extent)
            division = Apply(DIVIDE, (flat, extent), INT64)
            if volume(loops) * loop.extent < 2**63:  # then multiplying by the reciprocal is exact
                division = Apply(QUOTIENT, (flat, extent, self.argument(reciprocal)), INT64)
            rest = self.let(body, division)
            counters.append(self.let(body, flat - rest * extent))
            flat = rest
        return dict(zip(loops, (self.let(body, flat), *reversed(counters)), strict=False))

    def nest(self, body: list[Statement], loops: Sequence[Loop], position: Position) -> list[Statement]:
        """Open `loops` at the end of `body`, add their counters to `position`, and return the innermost body."""
        for loop in loops:
            position[loop] = counter = self.counter()
            inner: list[Statement] = []
            body.append(For(counter, 0, self.argument(loop.extent), inner))
            body = inner
        return body

    def share(self, body: list[Statement], units: int, work_each: int) -> tuple[list[Statement], Expression]:
        """Split independent units of work into tasks. Returns the body that does one unit, and its number."""
        units_per_task = even_block(units, max(1, TASK_WORK // max(1, work_each)))
        self.tasks = ceil_divide(units, units_per_task)
        unit, step, inner = self.counter(), self.argument(units_per_task), list[Statement]()
        body.append(For(unit, TASK * step, (TASK * step + step).at_most(self.argument(units)), inner))
        return inner, unit

    def finish(self, body: list[Statement]) -> Procedure:
        return Procedure(
            list(self.operands.values()), self.arguments, [*self.declarations, *body], self.tasks, self.scratch_bytes
        )


class Point:
    """Computes the values of `Map` and `GatherNode` nodes at one position, each once and on demand."""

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
            self._loaded[access] = self.writer.let(
                body, self.writer.read(access, self.writer.offset(access, self.position))
            )
        return self._loaded[access]

    def _compute(self, node: Node) -> Expression:
        if isinstance(node, GatherNode):
            table, index = node.reads
            entry = self.writer.read(
                table,
                self.writer.offset(table, self.position) + self.get(index) * self.writer.argument(table.strides[-1]),
            )
            return Apply(COPY, (entry,), node.write.value.dtype)
        assert isinstance(node, Map)
        return Apply(node.function, tuple(map(self.get, node.reads)), node.write.value.dtype)

    def store(self, writes: Sequence[Access]) -> None:
        """Compute and store `writes`.

        All loads come before the first store, which is what lets a write take the place of a read.
        """
        results = [self.get(write) for write in writes]
        for write, result in zip(writes, results, strict=True):
            self.body.append(Store(self.writer.operand(write), self.writer.offset(write, self.position), result))


def outside_accesses(nodes: Sequence[Node], stored: Sequence[Access]) -> list[Access]:
    """Return the accesses through which a group of nodes meets the rest of the plan, writes first."""
    inside = {node.write.value for node in nodes}
    reads = [access for node in nodes for access in node.reads if access.value not in inside]
    return list(dict.fromkeys([*stored, *reads]))


def work_of(nodes: Sequence[Node]) -> int:
    return sum(node.function.cost if isinstance(node, Map) else 1 for node in nodes) + 2
