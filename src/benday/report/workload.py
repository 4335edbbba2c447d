"""How much arithmetic and memory traffic a schedule has, from which its time can be estimated."""

from typing import NamedTuple

from benday.ir.nodes import Contraction, FusedKernel, GatherNode, Node
from benday.planning.schedule import Entry, Schedule


class Workload(NamedTuple):
    """The totals of one call. A loop that may stop early counts in full."""

    multiplies: float
    moved_bytes: float
    kernels: int


def workload_of(schedule: Schedule) -> Workload:
    runs = [
        (entry, times) for body, times in schedule.with_bodies() for entry in body.entries if entry.kind == "kernel"
    ]
    return Workload(
        sum(_multiplies(node) * times for entry, times in runs for node in entry.nodes),
        sum(_moved_bytes(entry) * times for entry, times in runs),
        sum(times for _, times in runs),
    )


def _multiplies(node: Node) -> float:
    if isinstance(node, Contraction):
        return node.reads[0].size  # whose axes are the result's and the summed ones
    return node.op.definition.multiplies(node.op) if isinstance(node, FusedKernel) else 0


def _moved_bytes(entry: Entry) -> int:
    """Return the bytes that a kernel reads and writes. Of a table, it reads only the rows that it looks up."""
    looked_up = {node.reads[0]: node.write.size for node in entry.nodes if isinstance(node, GatherNode)}
    accesses = (operand.logical for operand in (*entry.reads, *entry.writes))
    return sum(looked_up.get(access, access.footprint) * access.value.dtype.itemsize for access in accesses)
