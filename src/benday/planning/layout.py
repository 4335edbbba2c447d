"""How each tensor should lie in memory: in which order, so that reshapes need no copy, and in which type."""

from collections.abc import Mapping, Sequence

from benday.ir.graph import Op, Tensor
from benday.ir.layout_preferences import LayoutPreference
from benday.ir.types import DType


def gather_layout_preferences(
    ops: Sequence[Op], required: Mapping[Tensor, Sequence[int]]
) -> dict[Tensor, LayoutPreference]:
    """Return the layout preference of each tensor that has one.

    Preferences start at reshapes and at tensors with a given place, and travel back to the ops that can satisfy them.
    """
    layout_preferences = {tensor: LayoutPreference.exactly(tensor.shape, order) for tensor, order in required.items()}
    for op in reversed(ops):
        for tensor, preference in op.definition.passed_layout_preferences(op, layout_preferences):
            if preference and preference.neighbours:
                layout_preferences.setdefault(tensor, preference)
    return layout_preferences


def low_precision_tensors(ops: Sequence[Op]) -> dict[Tensor, DType]:
    """Return the tensors that are stored in 16 bits: those marked so, and those that a marked one only rearranges."""
    low_precision: dict[Tensor, DType] = {}
    for op in reversed(ops):
        low_precision.update((output, output.stored_as) for output in op.outputs if output.stored_as)
        if op.output in low_precision and (op.definition.is_view or op.definition.holds_operands):
            own = (x for x in op.inputs if x.producer and len(x.uses) == 1 and x.size <= op.output.size)
            low_precision.update(dict.fromkeys(own, low_precision[op.output]))
    return low_precision
