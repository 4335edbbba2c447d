"""Chooses an order of kernels that keeps the peak low: a few cheap orders are tried, and the best is kept."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

from benday.planning.dependencies import Kernel, renumber
from benday.planning.inplace import lifetimes, live_bytes
from benday.planning.overlap import just_in_time
from benday.planning.storage import Buffer, Storage


def choose_order(storage: Storage, kernels: Sequence[Kernel]) -> list[Kernel]:
    natural = sorted(kernels, key=lambda kernel: kernel.position)
    # Ranks that chose differently would gather weights at different times, and each for the others too.
    is_shared = any(kernel.role == "agreement" for kernel in kernels)
    tried = [natural] if is_shared else [natural, list(_on_demand(natural))]
    touched = {kernel: _arena_buffers(storage, kernel) for kernel in kernels}
    orders = [_freeing_first(storage, just_in_time(order), touched) for order in tried]
    return renumber(min(orders, key=lambda order: live_bytes(lifetimes(storage, order), len(order)).max()))


def _on_demand(kernels: Sequence[Kernel]) -> Iterator[Kernel]:
    """Yield each kernel as late as possible: just before the first that needs it, and after its deeper siblings."""
    seen: set[Kernel] = set()
    stack = [(kernel, False) for kernel in reversed(kernels) if not kernel.after]
    while stack:
        kernel, finished = stack.pop()
        if finished:
            yield kernel
        elif kernel not in seen:
            seen.add(kernel)
            stack.append((kernel, True))
            stack += [(leader, False) for leader in sorted(kernel.before, key=lambda kernel: kernel.position)]


def _arena_buffers(storage: Storage, kernel: Kernel) -> list[Buffer]:
    buffers = dict.fromkeys(map(storage.buffer, kernel.reads + kernel.writes))
    return [buffer for buffer in buffers if buffer.space == "arena"]


def _freeing_first(
    storage: Storage, preferred: Sequence[Kernel], touched: Mapping[Kernel, list[Buffer]]
) -> list[Kernel]:
    """Return the preferred order, except that a kernel which frees as much as it allocates runs as soon as it can."""
    rank = {kernel: position for position, kernel in enumerate(preferred)}
    users: dict[Buffer, dict[Kernel, None]] = {}
    for kernel in preferred:
        for buffer in touched[kernel]:
            users.setdefault(buffer, {})[kernel] = None
    allocated = {home.buffer for value, home in storage.homes.items() if not storage.writers[value]}
    waiting = {kernel: len(kernel.before) for kernel in preferred}
    ready: list[tuple[int, int]] = []
    order: dict[Kernel, None] = {}

    def offer(kernel: Kernel) -> None:
        if not waiting[kernel]:
            growth = sum(
                buffer.size * ((buffer not in allocated) - (len(users[buffer]) == 1)) for buffer in touched[kernel]
            )
            heapq.heappush(ready, (2 if kernel.kind == "return" else growth > 0, rank[kernel]))

    for kernel in preferred:
        offer(kernel)
    while ready:
        kernel = preferred[heapq.heappop(ready)[1]]
        if kernel in order:
            continue
        order[kernel] = None
        for buffer in touched[kernel]:
            del users[buffer][kernel]
            if buffer not in allocated or len(users[buffer]) == 1:
                allocated.add(buffer)
                for other in users[buffer]:
                    offer(other)
        for follower in kernel.after:
            waiting[follower] -= 1
            offer(follower)
    return list(order)
