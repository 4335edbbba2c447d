"""Mixed precision: which tensors are stored in 16 bits.

Arithmetic stays in float32. A tensor that is marked here is rounded when it is made and widened when it is read, inside
the kernels that do either. Its gradient takes the same mark in autodiff. So weights need no 16-bit copy, their
gradients and all sums are float32, and no op needs a second form.
"""

import numpy as np

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.traversal import weight_of
from benday.ir.types import FLOAT32, DType, without_repeats
from benday.ops.elementwise import Elementwise

#: Their results have a moderate range whatever their operands' is.
ALWAYS_NARROW = {"MatMul", "Einsum", "Conv", "ConvTranspose", "Softmax", "BlockedAttention"}
ALWAYS_NARROW |= {"LayerNormalization", "BatchNormalization", "RMSNormalization"}
#: Theirs can be far larger or smaller, and usually go on into a sum.
NEVER_NARROW = {"Pow", "Exp", "Log", "Reciprocal"}
#: These pass on what they are given, so an operand that is not known to be moderate may be a mask of -3.4e38.
PASSING_ON = {"Add", "Sub", "Sum", "Where", "Min", "Max", "Concat"}
FOLLOWING = {"Gelu", "Silu", "Dropout", "MaxPool", "Pad", "Gather", "Watch"}
LARGEST_MODERATE = 1000


def mark_activations(graph: Graph, dtype: DType) -> None:
    for op in graph.ordered():
        if op.outputs and op.output.dtype == FLOAT32 and op.name != "loss" and _is_narrow(op):
            op.output.stored_as = dtype


def _is_moderate(tensor: Tensor) -> bool:
    if tensor.value is not None:
        return bool(np.all(np.abs(without_repeats(tensor.value)) <= LARGEST_MODERATE))
    return bool(tensor.stored_as or weight_of(tensor))


def _is_narrow(op: Op) -> bool:
    floats = [each for each in op.inputs if each.dtype == FLOAT32]
    if op.type in ALWAYS_NARROW or (op.type == "Gather" and weight_of(op.inputs[0])):
        return True
    if not any(each.stored_as for each in floats) or op.type in NEVER_NARROW:
        return False
    if op.type in PASSING_ON or op.type == "Pad":
        return all(map(_is_moderate, floats)) and abs(op.attributes.get("value", 0)) <= LARGEST_MODERATE
    if op.type == "Mul" and op.inputs[0] is op.inputs[1]:
        return False
    if isinstance(op.definition, Elementwise):
        return all(_is_moderate(each) for each in floats if each.value is not None)
    return op.definition.is_view or op.type in FOLLOWING
