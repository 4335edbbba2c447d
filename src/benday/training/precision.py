"""Mixed precision: which tensors are stored in 16 bits.

Arithmetic stays in float32. A tensor that is marked here is rounded when it is made and widened when it is read, inside
the kernels that do either. Its gradient takes the same mark in autodiff. So weights need no 16-bit copy, their
gradients and all sums are float32, and no op needs a second form.
"""

import numpy as np

from benday.ir.definition import LARGEST_MODERATE
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.target import Target
from benday.ir.traversal import weight_of
from benday.ir.types import BFLOAT16, FLOAT32, DType, without_repeats
from benday.ops.arrays.contraction import PRODUCTS, suits_library
from benday.ops.layers.normalization import Normalization


def mark_activations(graph: Graph, dtype: DType, target: Target | None = None) -> None:
    for op in graph.ordered():
        if op.outputs and op.output.dtype == FLOAT32 and op.name != "loss" and _is_low_precision(op):
            op.output.stored_as = dtype
        if dtype == BFLOAT16 and (op.regions or (op.outputs and op.output.stored_as)):
            _let_products_round(op)
    # A term of one sum is computed in that sum's kernel, so rounding it would save nothing. A library's
    # product is a kernel of its own.
    for op in graph.ordered():
        if op.type in ("Mul", *PRODUCTS) and _is_only_added(op.output) and not (target and suits_library(op, target)):
            op.output.stored_as = None


def _is_token_norm(op: Op) -> bool:
    return isinstance(op.definition, Normalization) and tuple(op.attributes["axes"]) == (op.output.rank - 1,)


def _is_residual_sum(op: Op) -> bool:
    """Return whether the op adds to a transformer's residual stream, where rounding errors would pile up."""
    is_sum = op.type == "Add" and all(operand.shape == op.output.shape for operand in op.inputs)
    return is_sum and any(_is_token_norm(reader) and position == 0 for reader, position in op.output.uses)


def _is_only_added(tensor: Tensor) -> bool:
    readers = [reader for reader, _ in tensor.uses]
    return len(readers) == 1 and readers[0].type in ("Add", "Sub") and readers[0].output.shape == tensor.shape


def _let_products_round(op: Op) -> None:
    """Let a matrix product and its gradients round their operands, or those in a loop, whose tensors stay float32."""
    if op.type in PRODUCTS and op.output.dtype == FLOAT32:
        op.attributes = {**op.attributes, "rounds_to": "bfloat16"}
    for region in op.regions:
        for inner in region.ordered():
            _let_products_round(inner)


def _is_moderate(tensor: Tensor) -> bool:
    if tensor.value is not None:
        return bool(np.all(np.abs(without_repeats(tensor.value)) <= LARGEST_MODERATE))
    return bool(tensor.stored_as or weight_of(tensor))


def _is_low_precision(op: Op) -> bool:
    if _is_residual_sum(op):
        return False
    magnitude, floats = op.definition.magnitude_of(op), [operand for operand in op.inputs if operand.dtype == FLOAT32]
    if magnitude in ("moderate", "any"):
        return magnitude == "moderate"
    to_check = floats if magnitude == "passed on" else [tensor for tensor in floats if tensor.value is not None]
    return any(tensor.stored_as for tensor in floats) and all(map(_is_moderate, to_check))
