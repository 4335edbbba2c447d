"""How each tensor should lie in memory: in which order, so that reshapes need no copy, and in which type."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul

from benday.ir.graph import Op, Tensor
from benday.ir.types import DType, Shape
from benday.ops.base import Primitive
from benday.ops.elementwise import Elementwise


@dataclass(frozen=True, slots=True)
class Wish:
    neighbours: frozenset[tuple[int, int]]  # pairs of axes in which the second must lie just inside the first
    order: tuple[int, ...]  # an order that grants them

    @staticmethod
    def exactly(shape: Shape, order: Sequence[int]) -> "Wish":
        return Wish(frozenset(pairwise(axis for axis in order if shape[axis] > 1)), tuple(order))

    def apply(self, shape: Shape, natural: Sequence[int]) -> Sequence[int]:
        return natural if self.neighbours <= Wish.exactly(shape, natural).neighbours else self.order

    def renamed(self, axes: Mapping[int, int] | Sequence[int], rank: int) -> "Wish":
        known = axes if isinstance(axes, Mapping) else dict(enumerate(axes))
        order = dict.fromkeys((*(known[axis] for axis in self.order if axis in known), *range(rank)))
        pairs = frozenset((known[a], known[b]) for a, b in self.neighbours if known[a] != known[b])
        return Wish(pairs, tuple(order))


def gather_wishes(ops: Sequence[Op], required: Mapping[Tensor, Sequence[int]]) -> dict[Tensor, Wish]:
    """Wishes start at reshapes and at tensors with a given place, and travel back to the ops that can grant them."""
    wishes = {tensor: Wish.exactly(tensor.shape, order) for tensor, order in required.items()}
    for op in reversed(ops):
        wish = wishes.get(op.output)
        if op.type == "Reshape" and op.output.size:
            wish = _before_reshape(op.inputs[0].shape, op.output.shape, wish)
            passed_to = op.inputs
        elif wish and op.type == "Transpose":
            wish, passed_to = wish.renamed(op.attributes["perm"], op.output.rank), op.inputs
        elif isinstance(op.definition, Elementwise) or op.type == "Identity":
            passed_to = [tensor for tensor in op.inputs if tensor.shape == op.output.shape]
        else:
            passed_to = []
            for position in op.definition.overwritten(op) if isinstance(op.definition, Primitive) else ():
                if op.outputs[position] in wishes:
                    wishes.setdefault(op.inputs[position], wishes[op.outputs[position]])
        if wish and wish.neighbours:
            for tensor in passed_to:
                wishes.setdefault(tensor, wish)
    return wishes


def _before_reshape(old: Shape, new: Shape, wish: Wish | None) -> Wish | None:
    old_ends, new_ends = list(accumulate(old, mul)), set(accumulate(new, mul))
    long_axes = [axis for axis, extent in enumerate(old) if extent > 1]
    joined = frozenset((outer, inner) for outer, inner in pairwise(long_axes) if old_ends[outer] not in new_ends)
    if joined or not wish:
        return Wish(joined, tuple(range(len(old))))
    owners = {
        axis: next(each for each in long_axes if old_ends[each] >= math.prod(new[: axis + 1]))
        for axis, extent in enumerate(new)
        if extent > 1
    }
    return wish.renamed(owners, len(old))


def narrow_tensors(ops: Sequence[Op]) -> dict[Tensor, DType]:
    """The tensors that are stored in 16 bits: those marked so, and those that a marked one only rearranges."""
    narrow: dict[Tensor, DType] = {}
    for op in reversed(ops):
        narrow.update((each, each.stored_as) for each in op.outputs if each.stored_as)
        if op.output in narrow and (op.definition.is_view or op.type == "Assemble"):
            own = (each for each in op.inputs if each.producer and len(each.uses) == 1 and each.size <= op.output.size)
            narrow.update(dict.fromkeys(own, narrow[op.output]))
    return narrow
