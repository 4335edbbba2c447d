"""A group of maps and reductions over one domain, as every back end sees it.

A group that reduces works on one row at a time, in stages: a reduction's result is ready one stage after its operand.
Every store along the row is in one sweep, the last.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from benday.backends.codegen.writer import Loop, join_axes, memory_order, outside_accesses
from benday.ir.access import Access, Value
from benday.ir.nodes import Node, Reduce, reduced_axes


def vector_loop(loops: Sequence[Loop]) -> Loop:
    """Return the loop along which vector instructions do the most good."""

    def merit(loop: Loop) -> tuple[float, int]:
        weights = {access: access.footprint for access in loop.strides if access.in_memory}
        contiguous = sum(weight for access, weight in weights.items() if abs(loop.strides[access]) == 1)
        strided = sum(weight for access, weight in weights.items() if abs(loop.strides[access]) > 1)
        return (contiguous + 1) / (contiguous + strided + 1) * min(loop.extent, 8), loop.extent

    return max(reversed(loops), key=merit)


class Stage(NamedTuple):
    """One stage of a group's work on a row: the row values that it computes, and what its sweep reduces and stores."""

    row_maps: list[Access]  # the row values that are computed first
    reductions: list[Reduce]
    writes: list[Access] | None  # None in all sweeps but the last
    sweeps: bool


class Group:
    """The loops and stages of a fused group of maps and reductions."""

    def __init__(self, nodes: Sequence[Node], stored: Sequence[Access]) -> None:
        self.nodes, self.stored = nodes, stored
        self.producers = {node.write.value: node for node in nodes}
        domain, reduced = nodes[0].write.shape, reduced_axes(nodes)
        self.accesses = accesses = outside_accesses(nodes, stored)
        order = memory_order(range(len(domain)), accesses)
        kept_loops = join_axes(domain, [axis for axis in order if axis not in reduced], accesses)
        reduced_loops = join_axes(domain, [axis for axis in order if axis in reduced], accesses)
        self.vector = vector_loop([*kept_loops, *reduced_loops] or [Loop(1, dict.fromkeys(accesses, 0))])
        self.vector.is_vector, self.along_row = True, self.vector in reduced_loops
        self.kept = [loop for loop in kept_loops if loop is not self.vector]
        self.reduced = [loop for loop in reduced_loops if loop is not self.vector]
        #: The values with one element for each row.
        self.row_values = {node.write.value for node in nodes if reduced and not reduced & set(node.write.moving_axes)}
        self.row_writes = [write for write in stored if write.value in self.row_values]

    def stages(self) -> Iterator[Stage]:
        ready: dict[Value, int] = {}
        for node in self.nodes:
            start = max((ready.get(access.value, 0) for access in node.reads), default=0)
            ready[node.write.value] = start + isinstance(node, Reduce)
        writes, last = [write for write in self.stored if write.value not in self.row_values], max(ready.values())
        storing = max([last - 1, 0, *(ready[write.value] for write in writes)])
        maps = [node.write for node in self.nodes if not isinstance(node, Reduce)]
        for stage in range(last + 1):
            yield Stage(
                [write for write in maps if write.value in self.row_values and ready[write.value] == stage],
                [node for node in self.nodes if isinstance(node, Reduce) and ready[node.write.value] == stage + 1],
                writes if stage == storing else None,
                stage <= storing,
            )

    def needed_after(self, known: Collection[Value], reductions: Sequence[Reduce]) -> set[Value]:
        """Return the values that later sweeps read or store, once this one has computed `known` and `reductions`."""
        pending = [node for node in self.nodes if node.write.value not in known and node not in reductions]
        return {access.value for node in pending for access in node.reads} | {write.value for write in self.stored}
