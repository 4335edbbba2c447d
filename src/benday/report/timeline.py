"""A schedule laid out flat in time and in the arena, with the bodies of loops and branches in their places."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from benday.ir.access import Value
from benday.planning.schedule import Entry, Schedule
from benday.report.facts import Facts


@dataclass(frozen=True, slots=True)
class Step:
    """One entry of a schedule, such as a kernel or a loop, as the report shows it."""

    kind: str
    depth: int
    name: str
    ops: list[str]
    phase: str
    writes: list[str]
    tasks: int
    runs: int  # the most times in one call
    copied_bytes: int


@dataclass(frozen=True, slots=True)
class Block:
    """A value in the arena. Its bytes lie between `address` and `address + extent`, with gaps if it is strided."""

    name: str
    kind: str
    type: str
    bytes: int
    address: int
    extent: int
    first: int
    last: int
    is_alias: bool  # all its parts were made in place, and are blocks of their own


@dataclass
class Timeline:
    """The steps of a schedule in order, the bytes that are live at each, and the blocks in its arena."""

    tasks: Mapping[Entry, int]
    steps: list[Step] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    live_bytes: list[int] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # the one behind each step

    def add(self, schedule: Schedule, base: int = 0, around: int = 0, depth: int = 0, runs: int = 1) -> None:
        changes = [0] * (len(schedule.entries) + 1)
        for buffer, (first, last) in schedule.spans.items():
            changes[first] += buffer.size
            changes[last + 1] -= buffer.size
        starts, ends, live = [], [], around
        for entry, change in zip(schedule.entries, changes, strict=False):
            live += change
            outside = live - (entry.workspace.size if entry.workspace else 0)
            starts.append(len(self.steps))
            if entry.kind not in ("alias", "wait", "return"):
                self.steps.append(_step(entry, self.tasks.get(entry, 0), depth, runs))
                self.entries.append(entry)
                self.live_bytes.append(outside)
            for body in entry.bodies:
                self.add(
                    body,
                    base + (entry.workspace.address if entry.workspace else 0),
                    outside,
                    depth + 1,
                    runs * entry.count,
                )
            ends.append(len(self.steps) - 1)
        facts = Facts(schedule, in_place=True)
        for value, home in schedule.homes.items():
            if home.buffer.space == "arena":
                (first, last), place, width = facts.lifetime(value), home.place, value.dtype.itemsize
                reaches = [stride * (extent - 1) for extent, stride in zip(place.shape, place.strides, strict=True)]
                address = base + home.buffer.address + (place.offset + sum(min(0, reach) for reach in reaches)) * width
                makers = [schedule.entries[position] for position in facts.makers.get(value, [])]
                self.blocks.append(
                    Block(
                        name=value.name,
                        kind=_kind(value, makers),
                        type=f"{value.dtype.name}{list(place.shape)}",
                        bytes=place.size * width,
                        address=address,
                        extent=(sum(map(abs, reaches)) + 1) * width,
                        first=starts[first],
                        last=max(starts[first], ends[last]),
                        is_alias=bool(makers) and all(maker.kind == "alias" for maker in makers),
                    )
                )

    @property
    def peak(self) -> int:
        """The step at which the most bytes are live."""
        return max(range(len(self.live_bytes)), key=self.live_bytes.__getitem__, default=0)


def _kind(value: Value, makers: list[Entry]) -> str:
    nodes = (node for entry in makers for node in entry.nodes if any(write.value is value for write in node.writes))
    phase = next((node.op.scope.phase for node in nodes), "input")
    return {"forward": "activation", "backward": "gradient"}.get(phase, phase)


def _step(entry: Entry, tasks: int, depth: int, runs: int) -> Step:
    sources = list(dict.fromkeys(node.op.source for node in entry.nodes))
    return Step(
        kind=entry.kind,
        depth=depth,
        name=sources[-1].name if sources else "",
        ops=[op.type for op in sources],
        phase=sources[0].scope.phase if sources else "update",
        writes=[write.logical.value.name for write in entry.writes],
        tasks=tasks,
        runs=runs,
        copied_bytes=entry.copied_bytes,
    )
