"""What the built-in rules ask about tensors."""

import math

from benday.ir.graph import Op, Tensor
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

EPSILONS = {FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7, FLOAT32: 2.0**-23, FLOAT64: 2.0**-52}


def made_by(tensor: Tensor, *types: str) -> Op | None:
    """Return the tensor's producer if it has one of those types and the user has set no priorities on it."""
    op = tensor.producer
    return op if op and op.type in types and tensor is op.output and not op.priorities else None


def only_from(tensor: Tensor, *types: str) -> Op | None:
    """Return what `made_by` does, but only if the tensor has one reader, whose rewrite then removes the op."""
    op = made_by(tensor, *types)
    return op if op and len({reader for reader, _ in tensor.uses}) == 1 else None


def only_reader(tensor: Tensor, op_type: str) -> Op | None:
    readers = [op for op, _ in tensor.uses]
    return readers[0] if len(readers) == 1 and readers[0].type == op_type else None


def both_ways(op: Op) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    return (op.inputs[0], op.inputs[1]), (op.inputs[1], op.inputs[0])


def is_near(value: float | None, expected: float, like: Tensor) -> bool:
    """Return whether `value` equals `expected` but for the rounding of a few operations in the type of `like`."""
    tolerance = 4 * EPSILONS.get(like.dtype, 0)
    return value is not None and math.isclose(value, expected, rel_tol=tolerance)
