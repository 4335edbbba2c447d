"""Layout preferences: the order in which a tensor's reader would like it to lie in memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul

from benday.ir.types import Shape


@dataclass(frozen=True, slots=True)
class LayoutPreference:
    """The axes of a tensor that a reader wants next to each other in memory, and an axis order that achieves that."""

    neighbours: frozenset[tuple[int, int]]  # pairs of axes in which the second must lie just inside the first
    order: tuple[int, ...]  # an order that satisfies them

    @staticmethod
    def exactly(shape: Shape, order: Sequence[int]) -> "LayoutPreference":
        return LayoutPreference(frozenset(pairwise(axis for axis in order if shape[axis] > 1)), tuple(order))

    def apply(self, shape: Shape, natural: Sequence[int]) -> Sequence[int]:
        """Return the `natural` axis order if it satisfies the preference, and else the preferred one."""
        return natural if self.neighbours <= LayoutPreference.exactly(shape, natural).neighbours else self.order

    def renamed(self, axes: Mapping[int, int] | Sequence[int], rank: int) -> "LayoutPreference":
        known = axes if isinstance(axes, Mapping) else dict(enumerate(axes))
        order = dict.fromkeys((*(known[axis] for axis in self.order if axis in known), *range(rank)))
        pairs = frozenset((known[a], known[b]) for a, b in self.neighbours if known[a] != known[b])
        return LayoutPreference(pairs, tuple(order))


def before_reshape(old: Shape, new: Shape, preference: LayoutPreference | None) -> LayoutPreference | None:
    """Return the preference for a reshape's input, given the `preference` for its output."""
    old_ends, new_ends = list(accumulate(old, mul)), set(accumulate(new, mul))
    long_axes = [axis for axis, extent in enumerate(old) if extent > 1]
    joined = frozenset((outer, inner) for outer, inner in pairwise(long_axes) if old_ends[outer] not in new_ends)
    if joined or not preference:
        return LayoutPreference(joined, tuple(range(len(old))))
    owners = {
        axis: next(old_axis for old_axis in long_axes if old_ends[old_axis] >= math.prod(new[: axis + 1]))
        for axis, extent in enumerate(new)
        if extent > 1
    }
    return preference.renamed(owners, len(old))
