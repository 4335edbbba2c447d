"""How each tensor should lie in memory: in which order, so that reshapes need no copy, and in which type."""

from collections.abc import Mapping, Sequence

from benday.ir.graph import Op, Tensor
from benday.ir.layout_preferences import Wish
from benday.ir.types import DType


def gather_wishes(ops: Sequence[Op], required: Mapping[Tensor, Sequence[int]]) -> dict[Tensor, Wish]:
    """Wishes start at reshapes and at tensors with a given place, and travel back to the ops that can grant them."""
    wishes = {tensor: Wish.exactly(tensor.shape, order) for tensor, order in required.items()}
    for op in reversed(ops):
        for tensor, wish in op.definition.passed_wishes(op, wishes):
            if wish and wish.neighbours:
                wishes.setdefault(tensor, wish)
    return wishes


def narrow_tensors(ops: Sequence[Op]) -> dict[Tensor, DType]:
    """The tensors that are stored in 16 bits: those marked so, and those that a marked one only rearranges."""
    narrow: dict[Tensor, DType] = {}
    for op in reversed(ops):
        narrow.update((each, each.stored_as) for each in op.outputs if each.stored_as)
        if op.output in narrow and (op.definition.is_view or op.definition.holds_operands):
            own = (each for each in op.inputs if each.producer and len(each.uses) == 1 and each.size <= op.output.size)
            narrow.update(dict.fromkeys(own, narrow[op.output]))
    return narrow
