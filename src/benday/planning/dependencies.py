"""Kernels, and the order that they must keep.

The graph always holds a valid order, and repairs it locally after each edit (Pearce and Kelly's algorithm). So asking
whether an edit would close a cycle searches only the kernels between its two ends.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Literal

from benday.ir.access import Access, Value
from benday.ir.nodes import Check, Control, Exchange, Node, Role
from benday.ops.control_flow.checks import Checked

#: An edit that would need a longer search is refused, which keeps planning near-linear.
SEARCH_LIMIT = 2000


class Kernel:
    """Nodes that run as one. An "alias" is a copy whose two sides share storage, so nothing runs."""

    __slots__ = ("after", "before", "is_forward", "kind", "nodes", "position", "reads", "writes")

    def __init__(self, nodes: list[Node], kind: Literal["run", "alias", "commit", "wait", "return"] = "run") -> None:
        self.nodes, self.kind = nodes, kind
        self.reads: list[Access] = [read for node in nodes for read in node.reads if read.in_memory]
        self.writes: list[Access] = [write for node in nodes for write in node.writes if write.in_memory]
        self.before: dict[Kernel, None] = {}
        self.after: dict[Kernel, None] = {}
        self.position = 0
        self.is_forward = all(node.op.scope.phase == "forward" for node in nodes)

    @property
    def can_fail(self) -> bool:
        return any(isinstance(node, Check) or (isinstance(node, Control) and _holds_check(node)) for node in self.nodes)

    @property
    def role(self) -> Role | None:
        """The role of the transfer that this kernel starts, or None if it starts none."""
        return self.nodes[0].role if self.kind == "run" and isinstance(self.nodes[0], Exchange) else None

    @property
    def label(self) -> str:
        return repr(self.nodes[-1].op.source) if self.nodes else self.kind

    def __repr__(self) -> str:
        return f"<{self.label}>"


def _holds_check(node: Control) -> bool:
    graphs = (graph for region in node.regions for graph in region.with_regions())
    return any(isinstance(op.definition, Checked) for graph in graphs for op in graph.ops)


def link(first: Kernel, second: Kernel) -> None:
    first.after[second] = None
    second.before[first] = None


def unlink(first: Kernel, second: Kernel) -> None:
    del first.after[second], second.before[first]


def link_data_flow(kernels: Sequence[Kernel]) -> None:
    writers: dict[Value, list[Kernel]] = {}
    for kernel in kernels:
        for read in kernel.reads:
            for writer in writers.get(read.value, ()):
                link(writer, kernel)
        for write in kernel.writes:
            writers.setdefault(write.value, []).append(kernel)


def renumber(kernels: Iterable[Kernel]) -> list[Kernel]:
    ordered = list(kernels)
    for position, kernel in enumerate(ordered):
        kernel.position = position
    return ordered


def sort_kernels(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return a valid order that is as near as possible to the one given."""
    renumber(kernels)
    waiting = [len(kernel.before) for kernel in kernels]
    ready = [position for position, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(kernels[heapq.heappop(ready)])
        for follower in order[-1].after:
            waiting[follower.position] -= 1
            if not waiting[follower.position]:
                heapq.heappush(ready, follower.position)
    return renumber(order)


def _between(start: Kernel, end: Kernel, direct: bool) -> list[Kernel] | None:
    """Return the kernels between the two in the order that are tied to `start`, or None if one leads on to `end`.

    An edge straight from one to the other counts only if `direct`.
    """
    forwards = start.position < end.position
    found, seen = [start], {start}
    for kernel in found:
        for other in kernel.after if forwards else kernel.before:
            if other is end and (direct or kernel is not start):
                return None
            inside = other.position < end.position if forwards else other.position > end.position
            if inside and other not in seen:
                seen.add(other)
                found.append(other)
        if len(found) > SEARCH_LIMIT:
            return None
    return sorted(found[1:], key=attrgetter("position"))


def _rearrange(earlier: Kernel, later: Kernel, middle: Sequence[Kernel], direct: bool) -> bool:
    """Move what `later` needs ahead, and what needs `earlier` behind, so that `middle` can stand between."""
    followers = _between(earlier, later, direct)
    if followers is None:
        return False
    if not followers and not direct:
        earlier.position = later.position
        return True
    leaders = _between(later, earlier, direct)
    if leaders is None:
        return False
    moved = [*leaders, *middle, *followers]
    for kernel, position in zip(moved, sorted(kernel.position for kernel in moved), strict=True):
        kernel.position = position
    return True


def require_order(first: Kernel, second: Kernel) -> bool:
    """Make `first` run before `second`, unless it depends on it."""
    if first is second or (first.position > second.position and not _rearrange(second, first, [first, second], True)):
        return False
    link(first, second)
    return True


def contract(kept: Kernel, absorbed: Kernel) -> bool:
    """Give `kept` the edges of both, unless a path through a third kernel joins them."""
    earlier, later = (absorbed, kept) if absorbed.position < kept.position else (kept, absorbed)
    if not _rearrange(earlier, later, [earlier, later], False):
        return False
    for leader in list(absorbed.before):
        unlink(leader, absorbed)
        if leader is not kept:
            link(leader, kept)
    for follower in list(absorbed.after):
        unlink(absorbed, follower)
        if follower is not kept:
            link(kept, follower)
    return True
