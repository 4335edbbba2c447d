"""The kernel of a group of maps and reductions over one domain.

Neighbouring threads walk the loop that is contiguous in memory, a pack at a time where that divides it. A team shares
each row of a reduction. Values that a later stage needs wait in registers, or are computed again if the row is long.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from benday.backends.codegen.groups import Group, Stage
from benday.backends.codegen.syntax import (
    ZERO,
    Address,
    Apply,
    Declare,
    Do,
    Expression,
    For,
    Lambda,
    Memory,
    Number,
    Statement,
    Store,
    Variable,
    load,
)
from benday.backends.codegen.writer import Loop, Point, Position, Writer, volume
from benday.backends.cuda.writer import (
    BUSY_THREADS,
    PACK,
    THREADS,
    WARP,
    GridWriter,
    Kernel,
    Workshop,
    power_of_two,
    when,
)
from benday.base.sizes import ceil_divide
from benday.ir.access import Access, Value
from benday.ir.nodes import Node, Reduce

#: A thread's turns along a row are written out up to this many, and their values can then stay in registers.
FEW_TURNS = 4
MOST_WAITING_BYTES = 256


class Packs(NamedTuple):
    """The loop that a thread walks a pack at a time, and the accesses whose packs it moves in one instruction."""

    vector: Loop
    accesses: Collection[Access]

    @property
    def lanes(self) -> int:
        return PACK if self.accesses else 1


class PackPoint(Point):
    """A point in the loop over a pack's lanes, whose loads come before that loop and whose stores after it."""

    def __init__(
        self, writer: Writer, producers: dict[Value, Node], packs: Packs, start: Position, before: list[Statement]
    ) -> None:
        self.packs, self.start, self.before, self.lane = packs, start, before, writer.counter()
        self.after: list[Statement] = []
        here = start | {packs.vector: start[packs.vector] + self.lane}
        super().__init__(writer, producers, here, [], (packs.vector, before))

    def close(self) -> None:
        """Append the loop over the lanes, and the stores."""
        self.before += [For(self.lane, 0, self.packs.lanes, self.body, unrolled=self.packs.lanes), *self.after]

    def _registers(self, access: Access) -> Memory:
        memory = Memory(self.writer.name("a"), access.value.dtype)
        self.before.append(Declare(memory, self.packs.lanes))
        return memory

    def _address(self, access: Access) -> Address:
        return Address(self.writer.operand(access), self.writer.offset(access, self.start))

    def get(self, access: Access) -> Expression:
        if access in self.packs.accesses and access.value not in self.producers and access not in self._loaded:
            registers = self._registers(access)
            self.before.append(Do("load_pack({0}, {1})", [Address(registers, ZERO), self._address(access)]))
            self._loaded[access] = self.writer.let(self.body, load(registers, self.lane))
        return super().get(access)

    def store(self, writes: Sequence[Access]) -> None:
        for write in writes:
            registers, memory = self._registers(write), self.writer.operand(write)
            self.body.append(Store(registers, self.lane, self.get(write)))
            if write in self.packs.accesses:
                self.after.append(Do("store_pack({0}, {1})", [self._address(write), Address(registers, ZERO)]))
            else:
                store = Store(memory, self.writer.offset(write, self.position), load(registers, self.lane))
                self.after.append(For(self.lane, 0, self.packs.lanes, [store], unrolled=self.packs.lanes))


class FusedGrid(Group):
    """Builds the CUDA kernel of a fused group of maps and reductions."""

    def __init__(self, workshop: Workshop, nodes: Sequence[Node], stored: Sequence[Access]) -> None:
        super().__init__(nodes, stored)
        self.writer, loops, rank = GridWriter(), [*self.kept, *self.reduced], len(nodes[0].write.shape)
        may_pack = self.along_row or not self.reduced
        elementwise = (access for access in self.accesses if may_pack and len(access.shape) == rank)
        self.packed = {access for access in elementwise if workshop.has_packs(access, self.vector, loops)}
        self.lanes = PACK if self.packed else 1
        self.packs = Loop(self.vector.extent // self.lanes, {})
        (self.reduced if self.along_row else self.kept).append(self.packs)
        self.team = self._team_size()
        self.turns = ceil_divide(volume(self.reduced), self.team)
        self.held: dict[Value, Memory] = {}
        self.waiting: dict[Value, Memory] = {}

    def _team_size(self) -> int:
        length = volume(self.reduced)
        if self.along_row:
            return power_of_two(ceil_divide(length, FEW_TURNS), power_of_two(length, 1, WARP), THREADS)
        return power_of_two(min(BUSY_THREADS // volume(self.kept), length // FEW_TURNS), 1, WARP)

    def _in_elements(self, position: Position) -> Position:
        if self.packs in position:
            position[self.vector] = position.pop(self.packs) * self.lanes
        return position

    @contextmanager
    def _pack(self, body: list[Statement], position: Position) -> Iterator[PackPoint]:
        point = PackPoint(self.writer, self.producers, Packs(self.vector, self.packed), position, body)
        point.known = {value: load(memory, ZERO) for value, memory in self.held.items()}
        yield point
        point.close()

    def _row_point(self, body: list[Statement], position: Position) -> Point:
        point = Point(self.writer, self.producers, position, body)
        point.known = {value: load(memory, ZERO) for value, memory in self.held.items()}
        return point

    def build(self) -> Kernel:
        writer, top = self.writer, list[Statement]()
        if not self.reduced:
            body, position = writer.each_thread(top, self.kept)
            with self._pack(body, self._in_elements(position)) as point:
                point.store(self.stored)
            return writer.kernel(top)
        position, member, has_row = writer.each_team(top, self.kept, self.team, self.along_row)
        position, count = self._in_elements(position), writer.let(top, has_row * writer.argument(volume(self.reduced)))
        for stage in self.stages():
            row = self._row_point(top, position)
            for write in stage.row_maps:
                self.held[write.value] = writer.local(write.value.dtype, 1)
                top.append(Store(self.held[write.value], ZERO, row.get(write)))
            if stage.sweeps:
                self._sweep(top, position, member, count, stage)
        if self.row_writes:
            top.append(Do("__syncthreads()"))  # a write may take the place of a row value that others still read
            self._row_point(when(top, "{0} && !{1}", has_row, member), position).store(self.row_writes)
        return writer.kernel(top)

    def _sweep(self, top: list[Statement], row: Position, member: Expression, count: Expression, stage: Stage) -> None:
        writer, turn, body = self.writer, self.writer.counter(), list[Statement]()
        partials = {node: writer.local(node.write.value.dtype, 1) for node in stage.reductions}
        top += (Store(memory, ZERO, Number(node.identity, memory.dtype)) for node, memory in partials.items())
        number: Expression = turn
        if self.turns <= FEW_TURNS:
            top.append(For(turn, 0, self.turns, body, unrolled=self.turns))
            number = writer.let(body, turn * self.team + member)
            body = when(body, "{0} < {1}", number, count)
        else:
            top.append(For(turn, member, count, body, step=self.team, unrolled=max(FEW_TURNS // self.lanes, 2)))
        with self._pack(body, row | self._in_elements(writer.unravel(body, number, self.reduced))) as point:
            place = turn * self.lanes + point.lane
            point.known |= {value: load(memory, place) for value, memory in self.waiting.items()}
            for node, memory in partials.items():
                combined = Apply(node.function, (load(memory, ZERO), point.get(node.reads[0])), memory.dtype)
                point.body.append(Store(memory, ZERO, combined))
            if stage.writes is not None:
                point.store(stage.writes)
            elif self.turns <= FEW_TURNS:
                self._keep_for_later(point, place, stage.reductions)
        for node, memory in partials.items():
            self._combine_team(top, node, memory)
            self.held[node.write.value] = memory

    def _keep_for_later(self, point: Point, place: Expression, reductions: list[Reduce]) -> None:
        needed, size = self.needed_after(point.known, reductions), self.turns * self.lanes
        for value, expression in point.known.items():
            fits = size * sum(max(kept.dtype.itemsize, 4) for kept in (*self.waiting, value)) <= MOST_WAITING_BYTES
            if fits and value in needed and value not in self.held and value not in self.waiting:
                self.waiting[value] = self.writer.local(value.dtype, size)
                point.body.append(Store(self.waiting[value], place, expression))

    def _combine_team(self, top: list[Statement], node: Reduce, memory: Memory) -> None:
        stride, pair = (
            1 if self.along_row else THREADS // self.team,
            tuple(Variable(name, memory.dtype) for name in "ab"),
        )
        if self.team * stride > max(stride, WARP):
            self.writer.shared_bytes = max(self.writer.shared_bytes, THREADS * memory.dtype.itemsize)
        combine = Lambda(pair, [], Apply(node.function, pair, memory.dtype))
        top.append(Do(f"{{0}} = over_team<{self.team}, {stride}>({{0}}, {{1}}, shared)", [load(memory, ZERO), combine]))
