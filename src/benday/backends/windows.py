"""Divides a schedule's kernels into windows, by the mapped weights that they read.

A call that streams keeps only the weights of the running window and of the next one resident.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from benday.backends.executable import Place, WeightSpan, Window
from benday.base import mapped
from benday.ir.nodes import GatherNode
from benday.planning.schedule import Entry, Operand, Schedule


class _Read(NamedTuple):
    """One kernel's read of a mapped weight."""

    span: WeightSpan
    resident_bytes: int
    extent: Literal["whole", "slice", "rows"]  # what it touches each time: a loop takes slices, and a lookup rows


def windows_of(schedule: Schedule, names: Collection[str], window_bytes: int) -> list[Window]:
    """Return the windows in the order in which they first run. `names` are the frozen weights that lie in files.

    Kernels share a window while their weights take at most `window_bytes`. One that reads another part of a weight
    each time it runs has a window of its own.
    """
    if not names:
        return []
    windows: list[Window] = []
    numbers = {entry: number for number, entry in enumerate(schedule.launched())}
    for entry, reads in _reads_by_kernel(schedule, names, []):
        spans = [read.span for read in reads if read.extent == "whole"]
        partly_read = [read.span for read in reads if read.extent != "whole"]
        last = windows[-1] if windows else None
        if last and not partly_read and not last.partly_read:
            added = {read.span: read.resident_bytes for read in reads if read.span not in last.spans}
            size = last.resident_bytes + sum(added.values())
            if size <= window_bytes or not added:
                windows[-1] = Window([*last.launches, numbers[entry]], [*last.spans, *added], [], [], size)
                continue
        looked_up = [read.span for read in reads if read.extent == "rows"]
        size = sum(read.resident_bytes for read in reads)
        windows.append(Window([numbers[entry]], spans, partly_read, looked_up, size))
    return windows


def most_resident_bytes(windows: Sequence[Window]) -> int:
    """Return the most that a window and the one that is read ahead of it hold together."""
    sizes = [window.resident_bytes for window in windows]
    for window, following in pairwise(windows):
        read_ahead = (span for span in following.spans if span not in window.spans)
        sizes.append(window.resident_bytes + sum(map(_resident_bytes, read_ahead)))
    return max(sizes, default=0)


def _resident_bytes(span: WeightSpan) -> int:
    """Return what reading the span makes resident. At each end, half a huge page comes along on average."""
    return span.stop - span.start + mapped.FAULT_BYTES


def _reads_by_kernel(
    schedule: Schedule, names: Collection[str], arguments: Sequence[WeightSpan | None]
) -> Iterator[tuple[Entry, list[_Read]]]:
    """Yield the kernels that read mapped weights.

    For each argument of a region, `arguments` has the range of a weight in which its first byte moves, or None.
    """

    def first_byte(operand: Operand) -> WeightSpan | None:
        buffer, offset = operand.buffer, operand.byte_offset
        if buffer.space == "frozen" and buffer.key[1] in names:
            return WeightSpan(buffer.key[1], offset, offset)
        outer = arguments[buffer.key] if buffer.space == "operand" else None
        return outer and _widened(outer, offset, offset)

    for entry in schedule.entries:
        inner = []
        for argument in entry.arguments:
            span, travel = first_byte(argument.operand), argument.step * (entry.count - 1)
            inner.append(span and _widened(span, min(travel, 0), max(travel, 0)))
        for body in entry.bodies:
            yield from _reads_by_kernel(body, names, inner)
        if not entry.bodies and entry.kind in ("kernel", "collective", "transfer"):
            reads = [_read(entry, operand, first) for operand in entry.reads if (first := first_byte(operand))]
            if reads:
                yield entry, list(dict.fromkeys(reads))


def _widened(span: WeightSpan, by_start: int, by_stop: int) -> WeightSpan:
    return WeightSpan(span.name, span.start + by_start, span.stop + by_stop)


def _read(entry: Entry, operand: Operand, first_byte: WeightSpan) -> _Read:
    """Describe a kernel's read of an operand. `first_byte` is where that begins: a range, if a loop moves it."""
    access = operand.physical
    reach = Place(0, access.value.dtype, access.shape, access.strides).span
    span = _widened(first_byte, reach.start, reach.stop)
    whole = _resident_bytes(span)
    for node in entry.nodes:
        if isinstance(node, GatherNode) and node.reads[0] == operand.logical:
            row = Place(0, access.value.dtype, access.shape[:-1], access.strides[:-1]).span
            touched = node.reads[1].footprint * (len(row) + mapped.FAULT_BYTES)
            if touched < whole:
                return _Read(span, touched, "rows")
    if first_byte.start < first_byte.stop:
        return _Read(span, len(reach) + mapped.FAULT_BYTES, "slice")
    return _Read(span, whole, "whole")
