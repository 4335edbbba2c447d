"""Replays a schedule over its addresses and checks that every read sees the value that it expects.

It shares no logic with the planner. It knows nothing of priorities, dependencies or lifetimes: only which bytes each
entry touches, and which value it believes them to hold.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, product
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from benday.base.errors import CompilerBugError
from benday.ir.access import Access, Value
from benday.ir.nodes import Exchange, FusedKernel, Node, Pointwise
from benday.ir.types import Shape, by_shape
from benday.planning.schedule import Entry, Operand, Schedule

#: Each buffer outside the arena is given a stretch of addresses this long. The arena lies above them all.
SPACE, ARENA = 1 << 44, 1 << 62


@dataclass(slots=True)
class Bytes:
    """A strided set of addresses."""

    start: int
    width: int
    axes: tuple[tuple[int, int, int], ...]  # (axis, extent, stride) wherever the address moves
    low: int
    high: int

    @staticmethod
    def of(start: int, width: int, access: Access) -> Bytes:
        axes, below, above = _reach(access.shape, access.strides, width)
        return Bytes(start, width, axes, start + below, start + width + above)

    def meets(self, other: Bytes) -> bool:
        if self.high <= other.low or other.high <= self.low:
            return False
        return self.start == other.start or bool(np.shares_memory(self._as_array(), other._as_array()))

    def _as_array(self) -> Any:
        shape, strides = (*(extent for _, extent, _ in self.axes), self.width), (*(s for _, _, s in self.axes), 1)
        interface = {"version": 3, "typestr": "|u1", "shape": shape, "strides": strides, "data": (self.start, True)}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


@by_shape
def _reach(shape: Shape, strides: Shape, width: int) -> tuple[tuple[tuple[int, int, int], ...], int, int]:
    """Return the axes of `Bytes`, and the bytes by which they lead below and above the first element."""
    walk = enumerate(zip(shape, strides, strict=True))
    axes = tuple((axis, extent, stride * width) for axis, (extent, stride) in walk if extent > 1 and stride)
    moves = [(extent - 1) * stride for _, extent, stride in axes]
    return axes, sum(move for move in moves if move < 0), sum(move for move in moves if move > 0)


def verify_schedule(schedule: Schedule, is_atomic: bool = True) -> None:
    """Raise `CompilerBugError` if the schedule, or one within it, is wrong.

    Unless it `is_atomic`, the state may change before a check has passed.
    """
    for body, _ in schedule.with_bodies():
        _Replay(body).run(is_atomic)


class _Replay:
    """The replay of one schedule, which tracks the bytes that hold each value and the writes that corrupt them."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.entry = schedule, schedule.entries[0]
        self.spaces: dict[object, int] = {}
        self.unread = Counter(read.logical.value for entry in schedule.entries for read in entry.reads)
        self.unwritten = Counter(write.logical.value for entry in schedule.entries for write in entry.writes)
        self.damage: dict[Value, list[tuple[Bytes, Entry]]] = {}
        self.under_way: dict[Node | None, tuple[list[Bytes], list[Bytes]]] = {}  # what each transfer reads and writes
        # The values that will be read again, with their bounds in arrays so that one comparison finds all neighbours.
        self.slots: dict[Value, int] = {}
        self.tenants: list[Value] = []
        self.free_slots: list[int] = []
        self.lows, self.highs = np.zeros((2, len(schedule.homes) + 1), np.int64)

    def fail(self, problem: str) -> NoReturn:
        names = ", ".join(repr(write.logical.value.name) for write in self.entry.writes)
        position = self.schedule.entries.index(self.entry)
        raise CompilerBugError(
            f"The plan is wrong: entry {position} ({self.entry.kind} {names}) {problem}. Please report this."
        )

    def bytes_of(self, access: Access, buffer: Any) -> Bytes:
        base = ARENA + buffer.address if buffer.space == "arena" else self._space(buffer)
        width = access.value.dtype.itemsize
        region = Bytes.of(base + access.offset * width, width, access)
        if buffer.space == "arena" and (region.low < ARENA or region.high > ARENA + self.schedule.arena_bytes):
            self.fail(f"reaches {access.value.name!r} outside the arena")
        if buffer.space in ("state", "frozen", "constant") and (region.low < base or region.high > base + buffer.size):
            self.fail(f"reaches {access.value.name!r} outside its buffer")
        return region

    def _space(self, buffer: object) -> int:
        return self.spaces.setdefault(buffer, (len(self.spaces) + 3) * SPACE)

    def locate(self, operand: Operand) -> Bytes:
        """Return the operand's bytes, after checking that its corners are where its value keeps those elements."""
        logical, physical = operand.logical, operand.physical
        home = self.schedule.homes[logical.value]
        if operand.buffer is not home.buffer or logical.shape != physical.shape:
            self.fail(f"looks for {logical.value.name!r} in the wrong buffer")
        if home.layout.strides == home.place.strides:
            shift = home.place.offset - home.layout.offset
            found = logical.strides == physical.strides and logical.offset + shift == physical.offset
        else:
            axes = list(zip(logical.shape, logical.strides, physical.strides, strict=True))
            moves = [(0, 0), *((a * n, b * n) for extent, a, b in axes if extent > 1 for n in (1, extent - 1))]
            moves.append((sum((e - 1) * a for e, a, _ in axes), sum((e - 1) * b for e, _, b in axes)))
            found = all(self._address(home, logical.offset + a) == physical.offset + b for a, b in moves)
        if not found:
            self.fail(f"looks for the elements of {logical.value.name!r} in the wrong places")
        return self.bytes_of(physical, operand.buffer)

    @staticmethod
    def _address(home: Any, element: int) -> int:
        axes = zip(home.layout.shape, home.layout.strides, home.place.strides, strict=True)
        return int(
            home.place.offset + sum(element // own % extent * there for extent, own, there in axes if extent > 1)
        )

    def admit(self, value: Value) -> None:
        if value not in self.slots and self.unread[value]:
            slot = self.free_slots.pop() if self.free_slots else len(self.tenants)
            self.tenants[slot : slot + 1] = [value]
            self.slots[value] = slot
            whole = self.bytes_of(self.schedule.homes[value].place, self.schedule.homes[value].buffer)
            self.lows[slot], self.highs[slot] = whole.low, whole.high

    def run(self, is_atomic: bool) -> None:
        entries, homes = self.schedule.entries, self.schedule.homes
        given = [value for value in homes if not self.unwritten[value]]
        self.written: dict[Value, list[Bytes]] = {}
        for value in given:
            whole = self.bytes_of(homes[value].place, homes[value].buffer)
            if homes[value].buffer.space == "arena":  # the caller fills these in, in any order
                self.invalidate(whole, value)
                if any(self.damage.values()):
                    self.fail(f"begins with {value.name!r} on top of another input")
            self.written[value] = [whole]
            self.admit(value)
        if entries[-1].kind != "return":
            self.fail("is in a plan that does not end by returning")
        replaceable = {read.buffer for read in entries[-1].reads}
        committed = agreed = False
        for self.entry in entries:
            entry = self.entry
            committed |= entry.kind == "commit"
            role = next((node.role for node in entry.nodes if isinstance(node, Exchange)), None)
            agreed |= role == "agreement"
            if entry.can_fail and (committed or agreed):
                self.fail("can fail after the commit point, or after the ranks have agreed")
            if role == "agreement" and committed:
                self.fail("agrees after the commit point")
            if role == "departure" and not committed:
                self.fail("changes state before the commit point")
            for write in entry.writes:
                if write.buffer.space == "state" and is_atomic and not committed:
                    self.fail("changes state before the commit point")
                if write.buffer.space != "arena" and write.buffer not in replaceable:
                    self.fail("writes to memory that is read-only")
            self.step(entry)
        if self.under_way:
            self.fail("returns while a transfer is under way")
        starts = [position for position, entry in enumerate(entries) if not entry.joins_previous]
        for start, end in pairwise(starts):
            if end - start > 1:
                self.check_side_by_side(entries[start:end])

    def check_side_by_side(self, entries: list[Entry]) -> None:
        """Check that none of the kernels that share a launch touches what another writes."""
        writes = [(entry, self.locate(operand)) for entry in entries for operand in entry.writes]
        lows, highs = np.array([(region.low, region.high) for _, region in writes]).T
        for self.entry in entries:
            for region in map(self.locate, (*self.entry.reads, *self.entry.writes)):
                near = (writes[n] for n in ((lows < region.high) & (highs > region.low)).nonzero()[0].tolist())
                if any(writer is not self.entry and region.meets(written) for writer, written in near):
                    self.fail("touches memory that another kernel of its launch writes")

    def step(self, entry: Entry) -> None:
        reads, writes = ([(operand, self.locate(operand)) for operand in side] for side in (entry.reads, entry.writes))
        for operand, region in reads:
            self.check_read(operand.logical.value, region)
        if entry.kind == "alias":
            if reads[0][1] != writes[0][1]:
                self.fail("skips a copy between different addresses")
        else:
            self.check_within(entry, reads, writes)
            self.check_beside_transfers(entry, [region for _, region in reads], [region for _, region in writes])
        for operand, region in writes:
            value = operand.logical.value
            if any(region.meets(part) for part in self.written.get(value, ())):
                self.fail(f"writes part of {value.name!r} twice")
            if entry.kind != "alias":
                self.invalidate(region, value)
            self.written.setdefault(value, []).append(region)
            self.unwritten[value] -= 1
            self.admit(value)
        if entry.workspace:
            start, size = ARENA + entry.workspace.address, max(body.arena_bytes for body in entry.bodies)
            workspace = Bytes(start, size, (), start, start + size)
            if workspace.high > ARENA + self.schedule.arena_bytes or any(workspace.meets(b) for _, b in reads + writes):
                self.fail("has a workspace that overlaps its operands or leaves the arena")
            self.invalidate(workspace, None)
            self.check_beside_transfers(entry, [], [workspace])

    def check_beside_transfers(self, entry: Entry, reads: list[Bytes], writes: list[Bytes]) -> None:
        for sources, targets in self.under_way.values():
            pairs = (*product(writes, sources), *product((*reads, *writes), targets))
            if any(ours.meets(theirs) for ours, theirs in pairs):
                self.fail("touches memory that a transfer under way is using")
        if entry.kind == "wait":
            del self.under_way[entry.awaited]
        elif entry.nodes and isinstance(entry.nodes[0], Exchange):
            self.under_way[entry.nodes[0]] = reads, writes

    def check_read(self, value: Value, region: Bytes) -> None:
        if self.unwritten[value]:
            self.fail(f"reads {value.name!r} before it is written")
        for corrupted, culprit in self.damage.get(value, ()):
            if region.meets(corrupted):
                self.fail(f"reads {value.name!r} after entry {self.schedule.entries.index(culprit)} overwrote it")
        self.unread[value] -= 1
        if not self.unread[value]:
            self.free_slots.append(self.slots.pop(value))
            self.highs[self.free_slots[-1]] = 0

    def check_within(
        self, entry: Entry, reads: list[tuple[Operand, Bytes]], writes: list[tuple[Operand, Bytes]]
    ) -> None:
        """Check that a kernel writes over a read only element for element, or where its node says so.

        A tied pair must have the same addresses.
        """
        ties = {(node.reads[r].value, node.writes[w].value) for node in entry.nodes for r, w in node.ties}
        for position, (write, target) in enumerate(writes):
            if any(target.meets(other) for _, other in writes[:position]):
                self.fail("has two writes that overlap")
            for read, source in reads:
                if (read.logical.value, write.logical.value) in ties:
                    if source != target:
                        self.fail(f"changes {read.logical.value.name!r} in place, but its result lies elsewhere")
                elif source.meets(target):
                    node = entry.nodes[0]
                    in_step = isinstance(node, Pointwise) and read.logical.shape == write.logical.shape
                    in_step |= isinstance(node, FusedKernel) and (read.logical, write.logical) in node.pairs
                    if not in_step or source != target:
                        self.fail(f"overwrites {read.logical.value.name!r} while it still reads it")

    def invalidate(self, region: Bytes, writing: Value | None) -> None:
        """Record that a write to `region` corrupts any other live value that lies there."""
        lows, highs = self.lows[: len(self.tenants)], self.highs[: len(self.tenants)]
        for slot in ((lows < region.high) & (highs > region.low)).nonzero()[0].tolist():
            value = self.tenants[slot]
            if value is not writing and any(region.meets(part) for part in self.written[value]):
                self.damage.setdefault(value, []).append((region, self.entry))
