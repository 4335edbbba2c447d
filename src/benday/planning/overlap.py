"""Lets transfers run beside the kernels: each starts early, and a "wait" ends it as late as its window allows.

Both ends count as uses of its buffers, so the arena keeps them clear in between.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from benday.planning.dependencies import Kernel, link
from benday.planning.storage import Storage

SHARED_ROLES = ("joint", "agreement")


def link_transfers(kernels: Sequence[Kernel], commit: Kernel | None) -> None:
    """Add the ordering edges that the transfers' roles call for."""
    shared = sorted(
        (kernel for kernel in kernels if kernel.role in SHARED_ROLES), key=lambda kernel: kernel.nodes[0].op.number
    )
    for earlier, later in pairwise(shared):
        link(earlier, later)
    for agreement in (kernel for kernel in shared if kernel.role == "agreement"):
        for kernel in kernels:
            if kernel.can_fail or (kernel.role == "arrival" and kernel.nodes[0].op.definition.is_collective):
                link(kernel, agreement)
        if commit:
            link(agreement, commit)
    for kernel in kernels:
        if commit and kernel.role == "departure":
            link(commit, kernel)


def _is_free_to_start(kernel: Kernel) -> bool:
    return not kernel.before and kernel.role == "arrival"


def just_in_time(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernels with each arrival moved to just before the first kernel that needs it."""
    arrivals, order = set(filter(_is_free_to_start, kernels)), dict[Kernel, None]()
    if not arrivals:
        return list(kernels)
    for kernel in kernels:
        if kernel not in arrivals:
            order.update(dict.fromkeys((*filter(arrivals.__contains__, kernel.before), kernel)))
    return list(order)


def overlap(storage: Storage, kernels: Sequence[Kernel]) -> list[Kernel]:
    if not any(kernel.role for kernel in kernels):
        return list(kernels)
    return list(_with_waits(storage, _started_ahead(list(_followers_held_back(just_in_time(kernels))))))


def _followers_held_back(kernels: Sequence[Kernel]) -> Iterator[Kernel]:
    """Yield the kernels, holding back those that need a joint transfer's result until the next one is ready."""
    latest, held = None, dict[Kernel, None]()
    for kernel in kernels:
        if kernel.role in SHARED_ROLES or kernel.kind in ("commit", "return"):
            yield from (*held, kernel)
            latest, held = kernel if kernel.role == "joint" else None, {}
        elif any(leader is latest or leader in held for leader in kernel.before):
            held[kernel] = None
        else:
            yield kernel


def _bytes(transfers: Iterable[Kernel]) -> int:
    return sum(
        access.size * access.value.dtype.itemsize for kernel in transfers for access in kernel.reads or kernel.writes
    )


def _fit(transfers: Sequence[Kernel]) -> bool:
    """Return whether these transfers, all of one type, fit their window and so may be under way at once."""
    window = transfers[-1].nodes[0].op.attributes.get("window")
    return window is None or len(transfers) == 1 or _bytes(transfers) <= window


def _started_ahead(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernels with arrivals prefetched: where one is needed, as many more start as fit their window."""
    by_type: dict[str, list[Kernel]] = {}
    for kernel in filter(_is_free_to_start, kernels):
        by_type.setdefault(kernel.nodes[0].op.type, []).append(kernel)
    following: dict[Kernel, list[Kernel]] = {}
    for arrivals in by_type.values():
        end = 0
        for start, arrival in enumerate(arrivals, 1):
            started = end = max(end, start)
            while end < len(arrivals) and _fit(arrivals[start : end + 1]):
                end += 1
            following[arrival] = arrivals[started:end]
    return list(dict.fromkeys(early for kernel in kernels for early in (kernel, *following.get(kernel, ()))))


def _with_waits(storage: Storage, kernels: Sequence[Kernel]) -> Iterator[Kernel]:
    def clashes(transfer: Kernel, kernel: Kernel) -> bool:
        if transfer.role == "agreement" or kernel.kind == "return":
            return True
        theirs = ((access, storage.buffer(access)) for access in (*kernel.reads, *kernel.writes))
        sources, targets = ({storage.buffer(access) for access in side} for side in (transfer.reads, transfer.writes))
        return any(buffer in targets or (buffer in sources and access in kernel.writes) for access, buffer in theirs)

    under_way: list[Kernel] = []
    for kernel in kernels:
        due = [transfer for transfer in under_way if kernel.kind != "alias" and clashes(transfer, kernel)]
        if kernel.role and kernel.role != "arrival":
            rivals = [transfer for transfer in under_way if transfer.nodes[0].op.type == kernel.nodes[0].op.type]
            while not _fit([*rivals, kernel]):
                due.append(rivals.pop(0))
        for transfer in dict.fromkeys(due):
            under_way.remove(transfer)
            yield Kernel(transfer.nodes, "wait")
        if kernel.role:
            under_way.append(kernel)
        yield kernel
