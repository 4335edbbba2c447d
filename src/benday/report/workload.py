"""How much arithmetic and memory traffic a schedule has, from which its time can be estimated."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benday.ir.graph import Tensor, ancestors, evaluate
from benday.ir.nodes import Contraction, FusedKernel, GatherNode, Node
from benday.ir.types import Array, is_float
from benday.planning.schedule import Entry, Schedule


class Workload(NamedTuple):
    """The totals of one call."""

    multiplies: float
    moved_bytes: float
    kernels: int


def workload_of(schedule: Schedule, known: Mapping[Tensor, Array]) -> Workload:
    """Return the totals of a call. `known` has the values of some of its inputs, which may tell when loops stop."""
    runs = list(kernel_runs(schedule, known))
    return Workload(
        sum(multiplies(node) * times for entry, times in runs for node in entry.nodes),
        sum(moved_bytes(entry) * times for entry, times in runs),
        sum(times for _, times in runs),
    )


def kernel_runs(schedule: Schedule, known: Mapping[Tensor, Array]) -> Iterator[tuple[Entry, int]]:
    """Yield each kernel with the number of times that it runs. Both arms of a branch count."""
    for entry in schedule.entries:
        if entry.kind == "kernel":
            yield entry, 1
        for body in entry.bodies:
            iterations = _iterations(entry, known)
            yield from ((inner, times * iterations) for inner, times in kernel_runs(body, {}))


def _iterations(loop: Entry, known: Mapping[Tensor, Array]) -> int:
    """Return how often a loop runs. One that may stop early counts in full, unless whole numbers alone decide that."""
    if loop.needed is None:
        return loop.count
    needed = loop.nodes[0].op.inputs[-1]
    ops = ancestors([needed], within=lambda op: not is_float(op.output.dtype) and not op.regions)
    made = {output for op in ops for output in op.outputs}
    operands = (needed, *(operand for op in ops for operand in op.inputs))
    if not all(tensor in made or tensor in known or tensor.value is not None for tensor in operands):
        return loop.count
    return min(max(int(evaluate([needed], dict(known))[0]), 0), loop.count)


def multiplies(node: Node) -> float:
    if isinstance(node, Contraction) and not node.grouping:
        return node.reads[0].size  # whose axes are the result's and the summed ones
    return node.op.definition.multiplies(node.op) if isinstance(node, FusedKernel | Contraction) else 0


def moved_bytes(entry: Entry) -> int:
    """Return the bytes that a kernel reads and writes. Of a table, it reads only the rows that it looks up."""
    looked_up = {node.reads[0]: node.write.footprint for node in entry.nodes if isinstance(node, GatherNode)}
    accesses = (operand.logical for operand in (*entry.reads, *entry.writes))
    return sum(looked_up.get(access, access.footprint) * access.value.dtype.itemsize for access in accesses)
