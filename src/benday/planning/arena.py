"""Gives each buffer an address in one arena, so that buffers which are live together do not overlap."""

import bisect
from collections.abc import Callable, Mapping

import numpy as np

from benday.planning.storage import Buffer

Spans = Mapping[Buffer, tuple[int, int]]

GOOD_ENOUGH = 1.01
#: Placing by size is quadratic, so larger plans get only the sweep.
MOST_BUFFERS_BY_SIZE = 3000


def pack(spans: Spans, lower_bound: int) -> int:
    """Set each buffer's address, and return the arena's size."""

    def size_of(addresses: dict[Buffer, int]) -> int:
        return max((address + buffer.padded_size for buffer, address in addresses.items()), default=0)

    best = _sweep(spans)
    keys: list[Callable[[Buffer], tuple[int, ...]]] = [
        lambda buffer: (-buffer.padded_size, spans[buffer][0] - spans[buffer][1]),
        lambda buffer: (spans[buffer][0] - spans[buffer][1], -buffer.padded_size),
        lambda buffer: (-buffer.padded_size * (spans[buffer][1] - spans[buffer][0] + 1),),
    ]
    for key in keys:
        if size_of(best) > lower_bound * GOOD_ENOUGH and len(spans) <= MOST_BUFFERS_BY_SIZE:
            best = min(best, _lowest_gap(spans, sorted(spans, key=key)), key=size_of)
    for buffer, address in best.items():
        buffer.address = address
    return size_of(best)


def _sweep(spans: Spans) -> dict[Buffer, int]:
    """Assign addresses as an allocator would over time: each buffer takes the smallest hole that fits."""
    events = [
        (start, 0, -buffer.padded_size, number, buffer) for number, (buffer, (start, _)) in enumerate(spans.items())
    ]
    events += [(end, 1, 0, number, buffer) for number, (buffer, (_, end)) in enumerate(spans.items())]
    addresses: dict[Buffer, int] = {}
    holes: list[tuple[int, int]] = []  # (size, start), sorted
    by_start: dict[int, int] = {}
    by_end: dict[int, int] = {}
    top = 0

    def close(start: int) -> int:
        end = by_start.pop(start)
        del by_end[end], holes[bisect.bisect_left(holes, (end - start, start))]
        return end

    def open_hole(start: int, end: int) -> None:
        if start < end:
            by_start[start], by_end[end] = end, start
            bisect.insort(holes, (end - start, start))

    for _, freeing, _, _, buffer in sorted(events):
        size = buffer.padded_size
        if freeing:
            start, end = addresses[buffer], addresses[buffer] + size
            end = close(end) if end in by_start else end
            if start in by_end:
                close(start := by_end[start])
            if end == top:
                top = start
            else:
                open_hole(start, end)
        elif (fitting := bisect.bisect_left(holes, (size, 0))) < len(holes):
            start = addresses[buffer] = holes[fitting][1]
            open_hole(start + size, close(start))
        else:
            addresses[buffer], top = top, top + size
    return addresses


def _lowest_gap(spans: Spans, buffers: list[Buffer]) -> dict[Buffer, int]:
    """Give each buffer in turn the lowest address that is free for its whole life."""
    starts, ends = np.array([spans[buffer] for buffer in buffers]).T
    sizes = np.array([buffer.padded_size for buffer in buffers])
    addresses = np.zeros(len(buffers), np.int64)
    for index in range(1, len(buffers)):
        rivals = np.flatnonzero((starts[:index] <= ends[index]) & (ends[:index] >= starts[index]))
        rivals = rivals[np.argsort(addresses[rivals])]
        floors = np.maximum.accumulate(np.concatenate(([0], addresses[rivals] + sizes[rivals])))
        fits = np.append(addresses[rivals] - floors[:-1] >= sizes[index], True)
        addresses[index] = floors[fits.argmax()]
    return dict(zip(buffers, addresses.tolist(), strict=True))
