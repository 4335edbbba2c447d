"""In-placing: candidates are taken greedily by priority, and every decision is recorded with its reason."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from benday.ir.access import Access, Value
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import COPY, FusedKernel, Map, Node, Pointwise
from benday.ir.types import Shape
from benday.planning.dependencies import Kernel
from benday.planning.storage import Buffer, Refusal, Storage

DEFAULT_PRIORITY = 10.0

Variant = tuple[Op, str]
#: The highest priority that the user gave on a way through a kernel's nodes, and the variants on that way.
_Route = tuple[float | None, tuple[Variant, ...]]
Candidates = Callable[[Kernel], list["Candidate"]]


@dataclass(slots=True)
class Decision:
    """The outcome of trying a candidate whose path has this variant, and which would overwrite `operand`."""

    op: Op
    variant: str
    operand: Value
    refusal: Refusal


@dataclass(slots=True)
class Candidate:
    """A kernel's read and write, and the variants on the best path from one to the other."""

    kernel: Kernel
    read: Access
    write: Access
    user_priority: float | None  # the highest priority that the user gave on that path
    path: tuple[Variant, ...]

    @property
    def priority(self) -> float:
        return DEFAULT_PRIORITY if self.user_priority is None else self.user_priority

    def take(self, storage: Storage, anywhere: bool = False) -> Refusal:
        if is_copy(self.kernel):
            return storage.alias(self.kernel, anywhere)
        return storage.overwrite(self.kernel, self.read, self.write, anywhere)


def is_copy(kernel: Kernel) -> bool:
    only = kernel.nodes[0] if len(kernel.nodes) == 1 else None
    return isinstance(only, Map) and only.function == COPY and _keeps_type(only) and bool(kernel.reads)


def _keeps_type(node: Node) -> bool:
    return node.reads[0].value.dtype == node.write.value.dtype


def variant_at(node: Node, position: int, accesses: dict[Tensor, Access]) -> Variant | None:
    """Return the variant of the user's op that a node's read stands for, if the op can overwrite that operand."""
    source, read = node.op.source, node.reads[position]
    if source.scope.phase == "update" and not source.priorities:
        return None  # it has no name to ask about, and updates are most of a step's nodes
    variants = source.definition.variants_of(source) if source.outputs else {}
    if node.op is source and len(node.reads) == len(source.inputs):
        positions = [position]
    else:
        positions = [
            i for i in variants if source.inputs[i] in accesses and accesses[source.inputs[i]].value is read.value
        ]
    return next(((source, variants[operand]) for operand in positions if operand in variants), None)


def candidates_of(kernel: Kernel, accesses: dict[Tensor, Access]) -> Iterator[Candidate]:
    if kernel.kind == "run" and isinstance(kernel.nodes[0], FusedKernel):
        yield from (Candidate(kernel, read, write, None, ()) for read, write in kernel.nodes[0].pairs)
    if kernel.kind != "run" or not isinstance(kernel.nodes[0], Pointwise):
        return
    variants: dict[tuple[Node, int], Variant | None] = {}  # by the position of the read

    def extended(route: _Route, node: Node, position: int) -> _Route | None:
        """Return the route with that read of the node added, unless the user has forbidden its variant."""
        if (node, position) not in variants:
            variants[node, position] = variant_at(node, position, accesses)
        if (variant := variants[node, position]) is None:
            return route
        (highest, path), own = route, variant[0].priorities.get(variant[1])
        if own is not None:
            if own <= 0:
                return None
            highest = own if highest is None else max(highest, own)
        return highest, path if variant in path else (*path, variant)

    writes_like: dict[tuple[Shape, int], list[Access]] = {}
    for write in kernel.writes:
        writes_like.setdefault((write.shape, write.footprint), []).append(write)
    for start in dict.fromkeys(kernel.reads):
        if not (writes := writes_like.get((start.shape, start.footprint))):
            continue
        best: dict[Value, _Route] = {}
        for node in kernel.nodes:
            chosen: _Route | None = None
            for position, read in enumerate(node.reads):
                if read.value in best or read == start:
                    route = extended(best.get(read.value, (None, ())), node, position)
                    if route and (not chosen or (route[0] or DEFAULT_PRIORITY) > (chosen[0] or DEFAULT_PRIORITY)):
                        chosen = route
            if chosen:
                best[node.write.value] = chosen
        yield from (Candidate(kernel, start, write, *best[write.value]) for write in writes if write.value in best)


def candidate_finder(accesses: dict[Tensor, Access]) -> Candidates:
    """Return `candidates_of` as a function that looks at each kernel once."""
    found = cache(lambda kernel: list(candidates_of(kernel, accesses)))
    return lambda kernel: found(kernel) if kernel.kind == "run" else []


class Profile:
    """Bytes live at each position, kept up to date as buffers merge."""

    def __init__(self, storage: Storage, kernels: Sequence[Kernel]) -> None:
        self.spans = lifetimes(storage, kernels)
        self.live = live_bytes(self.spans, len(kernels))

    def merge(self, first: Buffer, second: Buffer, guarded: bool) -> Refusal:
        """Account for two buffers that have been united. If `guarded`, refuse a merge that raises the peak."""
        if first is second:
            return None
        host = first if first.values else second
        span = min(self.spans[first][0], self.spans[second][0]), max(self.spans[first][1], self.spans[second][1])
        changes = [
            (self.spans[first], -first.padded_size),
            (self.spans[second], -second.padded_size),
            (span, host.padded_size),
        ]
        peak = self.live.max() if guarded and first.size != second.size else None
        for (start, end), change in changes:
            self.live[start : end + 1] += change
        if peak is not None and self.live[span[0] : span[1] + 1].max() > peak:
            for (start, end), change in changes:
                self.live[start : end + 1] -= change
            return "it would keep a larger buffer alive, and raise the peak"
        self.spans[host] = span
        return None


def lifetimes(storage: Storage, kernels: Sequence[Kernel]) -> dict[Buffer, tuple[int, int]]:
    """Return the first and last position at which each buffer of the arena is in use.

    An input is in use from the start.
    """
    spans = {
        home.buffer: (0, 0)
        for value, home in storage.homes.items()
        if home.buffer.space == "arena" and not storage.writers[value]
    }
    homes = storage.homes
    for position, kernel in enumerate(kernels):
        for access in kernel.reads + kernel.writes:
            if (buffer := homes[access.value].buffer).space == "arena":
                spans[buffer] = spans[buffer][0] if buffer in spans else position, position
    return spans


def live_bytes(spans: dict[Buffer, tuple[int, int]], length: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    steps = np.zeros(length + 1, np.int64)
    for buffer, (start, end) in spans.items():
        steps[start] += buffer.padded_size
        steps[end + 1] -= buffer.padded_size
    return np.cumsum(steps[:-1]).reshape(length)


def place_in_place(storage: Storage, kernels: Sequence[Kernel], candidates_in: Candidates) -> list[Decision]:
    """Try each in-place candidate, highest priority first, and return the decisions.

    Among equal priorities, later kernels go first, since the last reader needs no reordering; then left operands.
    """
    candidates = [candidate for kernel in reversed(kernels) for candidate in candidates_in(kernel)]
    profile, decisions = Profile(storage, kernels), []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.priority):
        read, write, refusal = candidate.read, candidate.write, None
        # Output aliasing may have made this very pair already.
        done = (write in storage.in_place or candidate.kernel.kind == "alias") and storage.coincide(read, write)
        if not done:
            refusal = storage.attempt(
                partial(candidate.take, storage),
                partial(_keeps_layouts, candidate, [storage.physical(read), storage.physical(write)]),
                partial(profile.merge, storage.buffer(read), storage.buffer(write), candidate.user_priority is None),
            )
        decisions += [Decision(op, variant, read.value, refusal) for op, variant in candidate.path]
    return decisions


def _keeps_layouts(candidate: Candidate, before: Sequence[Access]) -> Refusal:
    """Refuse a candidate that would change a layout.

    Layouts were chosen for speed, which only a priority from the user outranks.
    """
    axes = candidate.read.moving_axes
    orders = [access.select(axes).order for access in before]
    return (
        "the two are laid out in different orders"
        if candidate.user_priority is None and orders[0] != orders[1]
        else None
    )
