"""Orders kernels into waves, whose members do not depend on each other and so can share one launch on a GPU.

A LoRA step has thousands of small kernels. Each alone would leave most of a GPU idle, and cost a launch.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from benday.ir.matrices import for_library
from benday.ir.nodes import Contraction, Pointwise
from benday.ir.target import Target
from benday.planning.dependencies import Kernel
from benday.planning.inplace import lifetimes, live_bytes
from benday.planning.storage import Buffer, Storage

#: A kernel moves ahead by at most so many waves, since its results then take memory for longer.
LONGEST_MOVE = 3
#: Waves are given up if they raise the peak of memory by more than this factor.
MOST_GROWTH = 1.1
#: A larger map shares no launch with a product, whose registers would leave room for too few of its threads.
LARGEST_SMALL_MAP = 1 << 19

Kind = Literal["product", "map", "small map"]
#: Kernels that share a launch.
Group = list[Kernel]


@dataclass
class _Wave:
    """Kernels that run alone, in order, and then groups that depend on nothing but those and earlier waves."""

    alone: list[Kernel] = field(default_factory=list)
    joined: dict[Kind, Group] = field(default_factory=dict)

    def has_launch_for(self, kind: Kind) -> bool:
        return kind in self.joined or (kind == "small map" and bool(self.joined))

    def waiting_for(self, kernels: Iterable[Kernel]) -> set[Kernel]:
        """Return the kernels of this wave that must run after one of those."""
        own = {*self.alone, *(kernel for group in self.joined.values() for kernel in group)}
        return {follower for kernel in kernels for follower in _followers(kernel) if follower in own}

    def hand_on_to(self, following: "_Wave", third: "_Wave") -> None:
        """Save a launch by moving a group into the next wave's launch.

        Nothing in that wave may wait for it, except small maps that can move on to the wave after.
        """
        for kind, group in list(self.joined.items()):
            saves_a_launch = following.has_launch_for(kind) and (kind != "small map" or len(self.joined) == 1)
            waiting = following.waiting_for(group)
            can_move = waiting <= set(following.joined.get("small map", ())) and not third.waiting_for(waiting)
            if saves_a_launch and (not waiting or (can_move and third.has_launch_for("small map"))):
                following.move_small_maps(waiting, third)
                following.joined[kind] = self.joined.pop(kind) + following.joined.get(kind, [])

    def move_small_maps(self, moved: set[Kernel], following: "_Wave") -> None:
        if moved:
            small = self.joined.pop("small map")
            if staying := [kernel for kernel in small if kernel not in moved]:
                self.joined["small map"] = staying
            following.joined.setdefault("small map", []).extend(kernel for kernel in small if kernel in moved)

    def groups(self) -> list[Group]:
        small = self.joined.get("small map", [])
        first, *others = [group for kind, group in self.joined.items() if kind != "small map"] or [[]]
        return [group for group in (*([kernel] for kernel in self.alone), first + small, *others) if group]


def _followers(kernel: Kernel) -> Iterator[Kernel]:
    """Yield the kernels that wait for this one, directly or through aliases, which do no work."""
    for follower in kernel.after:
        yield from _followers(follower) if follower.kind == "alias" else [follower]


def in_groups(storage: Storage, kernels: Sequence[Kernel], target: Target) -> list[Group]:
    """Return the kernels, in a valid order, as groups that may each share a launch."""
    singly = [[kernel] for kernel in kernels]
    if len(kernels) < target.fewest_kernels_to_join:
        return singly
    groups: list[Group] = []
    between_barriers: list[Kernel] = []
    for kernel in kernels:
        if kernel.kind in ("commit", "wait", "return") or kernel.role or kernel.can_fail:
            groups += [*_in_waves(between_barriers, target), [kernel]]
            between_barriers = []
        else:
            between_barriers.append(kernel)
    peak, old_peak = (live_bytes(group_lifetimes(storage, order), len(kernels)).max() for order in (groups, singly))
    return groups if peak <= MOST_GROWTH * old_peak else singly


def group_lifetimes(storage: Storage, groups: Sequence[Group]) -> dict[Buffer, tuple[int, int]]:
    """Return the lifetimes of the buffers, where all that a group touches is in use for the whole of it."""
    bounds: list[tuple[int, int]] = []
    for group in groups:
        bounds += [(len(bounds), len(bounds) + len(group) - 1)] * len(group)
    spans = lifetimes(storage, [kernel for group in groups for kernel in group])
    return {buffer: (bounds[start][0], bounds[end][1]) for buffer, (start, end) in spans.items()}


def _kind_of(kernel: Kernel, target: Target) -> Kind | None:
    """Return which launches the kernel can share, or None if it needs its own or none."""
    first = kernel.nodes[0]
    if kernel.kind != "run" or not isinstance(first, Pointwise) or for_library(first, target):
        return None
    if any(isinstance(node, Contraction) for node in kernel.nodes):
        return "product"
    return "small map" if first.write.size <= LARGEST_SMALL_MAP else "map"


def _in_waves(kernels: Sequence[Kernel], target: Target) -> list[Group]:
    """Put each kernel into the first wave that has its operands, or into a later one if that saves a launch."""
    waves = [_Wave()]
    ready_in: dict[Kernel, int] = {}  # the first wave that can use a kernel's results
    for kernel in kernels:
        earliest = max(len(waves) - 1 - LONGEST_MOVE, 0, *(ready_in.get(leader, 0) for leader in kernel.before))
        if kernel.kind == "alias":
            ready_in[kernel] = earliest
            continue
        if earliest == len(waves):
            waves.append(_Wave())
        if kind := _kind_of(kernel, target):
            number = next((n for n in range(earliest, len(waves)) if waves[n].has_launch_for(kind)), earliest)
            waves[number].joined.setdefault(kind, []).append(kernel)
            ready_in[kernel] = number + 1
        else:
            waves[earliest].alone.append(kernel)
            ready_in[kernel] = earliest
    for wave, following, third in zip(waves, waves[1:], [*waves[2:], _Wave()], strict=False):
        wave.hand_on_to(following, third)
    aliases = [kernel for kernel in kernels if kernel.kind == "alias"]
    return list(_with_aliases([group for wave in waves for group in wave.groups()], aliases))


def _with_aliases(groups: Sequence[Group], aliases: Sequence[Kernel]) -> Iterator[Group]:
    """Yield the groups, with each alias just before the first that waits for it."""
    position = {alias: number for number, alias in enumerate(aliases)}

    def needed_by(kernels: Iterable[Kernel]) -> Iterator[Group]:
        leaders = {leader for kernel in kernels for leader in kernel.before if leader in position}
        for alias in sorted(leaders, key=position.__getitem__):
            if position.pop(alias, None) is not None:
                yield from needed_by([alias])
                yield [alias]

    for group in groups:
        yield from needed_by(group)
        yield group
    yield from ([alias] for alias in position)
