"""In-placing: candidates are taken greedily by priority, and every decision is recorded with its reason."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from benday.ir.access import Access, Value
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import COPY, Map, Node, Pointwise, Whole
from benday.planning.dependencies import Kernel
from benday.planning.storage import Buffer, Refusal, Storage

DEFAULT_PRIORITY = 10.0

Variant = tuple[Op, str]


@dataclass(frozen=True, slots=True)
class Decision:
    """A candidate was tried whose path has this variant, and which would overwrite `operand`."""

    op: Op
    variant: str
    operand: Value
    refusal: Refusal


@dataclass(frozen=True, slots=True)
class Candidate:
    """A kernel's read and write, and the variants on the best path from one to the other."""

    kernel: Kernel
    read: Access
    write: Access
    wished: float | None  # the highest priority that the user gave on that path
    path: tuple[Variant, ...]

    @property
    def priority(self) -> float:
        return DEFAULT_PRIORITY if self.wished is None else self.wished

    def take(self, storage: Storage, anywhere: bool = False) -> Refusal:
        if is_copy(self.kernel):
            return storage.alias(self.kernel, anywhere)
        return storage.overwrite(self.kernel, self.read, self.write, anywhere)


def is_copy(kernel: Kernel) -> bool:
    only = kernel.nodes[0] if len(kernel.nodes) == 1 else None
    return isinstance(only, Map) and only.function == COPY and _keeps_type(only) and bool(kernel.reads)


def _keeps_type(node: Node) -> bool:
    return node.reads[0].value.dtype == node.write.value.dtype


def variant_at(node: Node, read: Access, accesses: dict[Tensor, Access]) -> Variant | None:
    """The variant of the user's op that this read stands for, if it reads an operand that the op can overwrite."""
    source = node.op.source
    if source.scope.phase == "update" and not source.priorities:
        return None  # it has no name to ask about, and updates are most of a step's nodes
    variants = source.definition.variants_of(source) if source.outputs else {}
    if node.op is source and len(node.reads) == len(source.inputs):
        positions = [next(position for position, each in enumerate(node.reads) if each is read)]
    else:
        positions = [
            i for i in variants if source.inputs[i] in accesses and accesses[source.inputs[i]].value is read.value
        ]
    return next(((source, variants[position]) for position in positions if position in variants), None)


def candidates_of(kernel: Kernel, accesses: dict[Tensor, Access]) -> Iterator[Candidate]:
    if kernel.kind == "run" and isinstance(kernel.nodes[0], Whole):
        yield from (Candidate(kernel, read, write, None, ()) for read, write in kernel.nodes[0].pairs)
    if kernel.kind != "run" or not isinstance(kernel.nodes[0], Pointwise):
        return
    variants = {node: [variant_at(node, read, accesses) for read in node.reads] for node in kernel.nodes}
    for start in dict.fromkeys(kernel.reads):
        writes = [write for write in kernel.writes if write.shape == start.shape and write.footprint == start.footprint]
        if not writes:
            continue
        best: dict[Value, tuple[float | None, tuple[Variant, ...]]] = {}
        for node in kernel.nodes:
            options = []
            for read, variant in zip(node.reads, variants[node], strict=True):
                if read == start or read.value in best:
                    wished, path = best.get(read.value, (None, ()))
                    own = variant[0].priorities.get(variant[1]) if variant else None
                    if own is None or own > 0:
                        wished = max((each for each in (wished, own) if each is not None), default=None)
                        options.append((wished, (*path, variant) if variant and variant not in path else path))
            if options:
                best[node.write.value] = max(options, key=lambda option: option[0] or DEFAULT_PRIORITY)
        yield from (Candidate(kernel, start, write, *best[write.value]) for write in writes if write.value in best)


class Profile:
    """Bytes live at each position, kept up to date as buffers merge."""

    def __init__(self, storage: Storage, kernels: Sequence[Kernel]) -> None:
        self.spans = lifetimes(storage, kernels)
        self.live = live_bytes(self.spans, len(kernels))

    def merge(self, first: Buffer, second: Buffer, guarded: bool) -> Refusal:
        """Call it once the two have been united. If `guarded`, it refuses a merge that raises the peak."""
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
    """The first and last position at which each buffer of the arena is in use. An input is in use from the start."""
    spans = {
        home.buffer: (0, 0)
        for value, home in storage.homes.items()
        if home.buffer.space == "arena" and not storage.writers[value]
    }
    for position, kernel in enumerate(kernels):
        for access in (*kernel.reads, *kernel.writes):
            if (buffer := storage.buffer(access)).space == "arena":
                spans[buffer] = spans.get(buffer, (position,))[0], position
    return spans


def live_bytes(spans: dict[Buffer, tuple[int, int]], length: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    steps = np.zeros(length + 1, np.int64)
    for buffer, (start, end) in spans.items():
        steps[start] += buffer.padded_size
        steps[end + 1] -= buffer.padded_size
    return np.cumsum(steps[:-1]).reshape(length)


def place_in_place(storage: Storage, kernels: Sequence[Kernel], accesses: dict[Tensor, Access]) -> list[Decision]:
    """Among equal priorities, later kernels go first, since the last reader needs no reordering; then left operands."""
    candidates = [candidate for kernel in reversed(kernels) for candidate in candidates_of(kernel, accesses)]
    profile, decisions = Profile(storage, kernels), []
    for candidate in sorted(candidates, key=lambda each: -each.priority):
        read, write, is_default = candidate.read, candidate.write, candidate.wished is None
        steps: list[Callable[[], Refusal]] = [
            partial(candidate.take, storage),
            partial(_keeps_layouts, candidate, [storage.physical(read), storage.physical(write)]),
            partial(profile.merge, storage.buffer(read), storage.buffer(write), is_default),
        ]
        # Delivering an output may have made this very pair already.
        done = storage.coincide(read, write) and (write in storage.in_place or candidate.kernel.kind == "alias")
        refusal = None if done else storage.attempt(*steps)
        decisions += [Decision(op, variant, read.value, refusal) for op, variant in candidate.path]
    return decisions


def _keeps_layouts(candidate: Candidate, before: Sequence[Access]) -> Refusal:
    """Layouts were chosen for speed, which only a priority from the user outranks."""
    axes = candidate.read.moving_axes
    orders = [access.select(axes).order for access in before]
    return "the two are laid out in different orders" if candidate.wished is None and orders[0] != orders[1] else None
