"""A finished plan, as data: what the verifier checks and what a back end turns into code."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from benday.ir.access import Access, Value
from benday.ir.graph import FOLDING_LIMIT, Tensor
from benday.ir.nodes import Node
from benday.ir.target import Target
from benday.planning.inplace import Decision
from benday.planning.storage import Buffer, Home

LAUNCHED = ("kernel", "collective", "transfer")
CONSTANT_ALIGNMENT = 16


@dataclass(slots=True)
class Operand:
    """An access in its value's own numbering, and the same elements in the buffer."""

    logical: Access
    physical: Access
    buffer: Buffer

    @property
    def byte_offset(self) -> int:
        return self.buffer.address + self.physical.offset * self.physical.value.dtype.itemsize

    def alignment(self, target: Target) -> int:
        """Return a power of two that its address is a multiple of, on a device that has copied the constants."""
        itemsize, space = self.physical.value.dtype.itemsize, self.buffer.space
        of_buffer = {"constant": CONSTANT_ALIGNMENT, "operand": self.buffer.alignment}.get(space, target.alignment)
        return math.gcd(of_buffer, self.physical.offset * itemsize)


@dataclass(frozen=True, slots=True)
class Argument:
    """Memory that a region borrows from the entry that runs it. It moves on by `step` bytes with each iteration."""

    operand: Operand
    step: int = 0


@dataclass(eq=False, slots=True)
class Entry:
    """One item of a schedule, such as a kernel launch, a transfer, a loop or the commit point, with its operands."""

    kind: Literal["kernel", "collective", "transfer", "wait", "alias", "commit", "repeat", "if", "return"]
    nodes: list[Node]
    reads: list[Operand]
    writes: list[Operand]
    can_fail: bool = False
    copied_bytes: int = 0
    joins_previous: bool = False  # it may run at the same time as the kernel before it, and those that this joins
    awaited: Node | None = None  # of the collective or transfer that a wait ends
    # A repeat, or an if (whose condition is its first read):
    count: int = 1
    needed: Operand | None = None  # a repeat stops after so many iterations
    bodies: list[Schedule] = field(default_factory=list)
    arguments: list[Argument] = field(default_factory=list)  # the buffer of a body with key i is argument i
    workspace: Buffer | None = None  # the bodies' arena


@dataclass
class Schedule:
    """The plan of one graph: its entries in order, and where each value lies in memory."""

    entries: list[Entry]
    homes: dict[Value, Home]
    spans: dict[Buffer, tuple[int, int]]  # the first and last entry at which each buffer of the arena is in use
    arena_bytes: int
    lower_bound_bytes: int
    inputs: list[Operand | None]  # None for one that is empty
    results: list[Operand | None]
    accesses: dict[Tensor, Access]
    decisions: list[Decision]

    def with_bodies(self) -> Iterator[tuple[Schedule, int]]:
        """Yield this schedule and those within it, each with the most times that it runs."""
        yield self, 1
        for entry in self.entries:
            for body in entry.bodies:
                yield from ((inner, times * entry.count) for inner, times in body.with_bodies())

    def all_entries(self) -> Iterator[Entry]:
        return (entry for schedule, _ in self.with_bodies() for entry in schedule.entries)

    def launched(self) -> Iterator[Entry]:
        """Yield the kernels and transfers, with those of each region in its place.

        An executable numbers them in this order.
        """
        for entry in self.entries:
            yield from [entry] if entry.kind in LAUNCHED else ()
            for body in entry.bodies:
                yield from body.launched()

    def constants(self) -> list[Buffer]:
        """Return the buffers of the constants, each of which has its array as its key.

        Several views of the same bytes, such as a tied table, give one buffer.
        """
        homes = (home for schedule, _ in self.with_bodies() for home in schedule.homes.values())
        buffers = (home.buffer for home in homes if home.buffer.space == "constant")
        return list({(buffer.key.ctypes.data, buffer.size): buffer for buffer in buffers}.values())

    def frozen_bytes(self) -> int:
        """Return the size of the constants that are too large to have been folded.

        They are weights, read where the model has them.
        """
        return sum(buffer.size for buffer in self.constants() if buffer.key.size > FOLDING_LIMIT)
