"""Matrix products. `Einsum` is the one that reaches the matmul core; MatMul and convolution are spellings of it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import Contraction, Node, RoundedProduct, WinogradProduct
from benday.ir.target import Target
from benday.ir.types import Array, RuleError, Shape, Type, broadcast_shapes, require, widened
from benday.ops.base import Primitive, common_dtype
from benday.ops.compose import cast, reshape, total, transpose, widen

Equation = tuple[Shape, Shape, Shape]
PRODUCTS = ("MatMul", "Einsum")
FEWEST_PARTS = 4
#: By a product's attribute `rounds_to`, which says how far mixed precision may round float32 operands.
NODES = {None: Contraction, "bfloat16": RoundedProduct, "int16": WinogradProduct}


def einsum_like(op: Op, labels: Equation, left: Tensor, right: Tensor) -> Tensor:
    """Emit a product that may round its operands as the product `op` does."""
    rounding = {"rounds_to": op.attributes["rounds_to"]} if op.attributes.get("rounds_to") else {}
    return left.apply("Einsum", right, labels=labels, **rounding)


def _extents(labels: Equation, inputs: Sequence[Tensor]) -> dict[int, int]:
    extents: dict[int, int] = {}
    for own, tensor in zip(labels, inputs, strict=False):
        for label, extent in zip(own, tensor.shape, strict=True):
            if extents.setdefault(label, extent) != extent:
                raise RuleError(f"an axis has extents {extents[label]} and {extent}")
    return extents


def _sides(op: Op) -> tuple[int, int, int]:
    """Return the depth, the rows and the columns of a MatMul or an Einsum."""
    left, right = op.inputs
    if op.type == "MatMul":
        rows = math.prod(left.shape[:-1] if right.rank <= 2 else left.shape[-2:-1])
        return left.shape[-1], rows, right.shape[-1] if right.rank > 1 else 1
    of_left, of_right, result = map(set, op.attributes["labels"])
    extents = _extents(op.attributes["labels"], op.inputs)
    groups = of_left - result, of_left - of_right, of_right - of_left
    depth, rows, columns = (math.prod(extents[label] for label in group) for group in groups)
    return depth, rows, columns


def suits_library(op: Op, target: Target) -> bool:
    """Return whether the op is a product of the size that goes to the target's library, if its layout allows that."""
    if op.type not in PRODUCTS or op.definition.multiplies(op) < target.fewest_library_multiplies:
        return False
    return min(_sides(op)) >= target.shortest_library_side


@register
class Einsum(Primitive):
    """A contraction of two operands.

    `labels` numbers the axes of the left operand, the right and the result. Each label is in two or all three.
    """

    magnitude = "moderate"
    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        extents = _extents(attributes["labels"], inputs)
        return [Type(tuple(extents[label] for label in attributes["labels"][2]), common_dtype(inputs))]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        left, right = (array.astype(widened(array.dtype), copy=False) for array in arrays)
        left_labels, right_labels, result = map(list, op.attributes["labels"])
        return [np.einsum(left, left_labels, right, right_labels, result)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return _gradients(op, op.attributes["labels"], op.inputs[0], op.inputs[1], backward.gradient)

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        """Keep the product for the matmul core, perhaps in parts, or else rewrite it as a fused sum.

        Without two sides and a depth to reuse operands along, panel packing gains nothing over a fused sum.
        """
        left, right, result = op.attributes["labels"]
        extents = _extents(op.attributes["labels"], op.inputs)
        depth = [label for label in left if label not in result]
        is_deep, *sides = (extent > 1 for extent in _sides(op))
        is_reused = is_deep and (any(sides) if target.has_gemv else all(sides))
        if is_reused and op.output.dtype in target.product_types:
            return _in_parts(op, depth, extents, target)
        labels = [*result, *depth]
        operands = []
        for own, tensor in zip((left, right), op.inputs, strict=True):
            ordered = transpose(tensor, [own.index(label) for label in labels if label in own])
            operands.append(widen(reshape(ordered, [extents[label] if label in own else 1 for label in labels])))
        summed = total(operands[0] * operands[1], range(len(result), len(labels)), keepdims=False)
        return [cast(summed, op.output.dtype)]

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        left, right, result = op.attributes["labels"]
        extents = _extents(op.attributes["labels"], op.inputs)
        labels = [*result, *(label for label in left if label not in result)]
        shape = tuple(extents[label] for label in labels)
        operands = [
            read.arrange(shape, [own.index(label) if label in own else None for label in labels])
            for own, read in zip((left, right), reads, strict=True)
        ]
        return [NODES[op.attributes.get("rounds_to")](op, operands, list(writes))]

    def multiplies(self, op: Op) -> float:
        return math.prod(_extents(op.attributes["labels"], op.inputs).values())


def _in_parts(op: Op, depth: Sequence[int], extents: Mapping[int, int], target: Target) -> list[Tensor] | None:
    """Split a deep product with a small result, such as a convolution's weight gradient, into a sum of shallower ones.

    Threads can then share it without each reading both operands whole.
    """
    y, (left, right, result) = op.output, op.attributes["labels"]
    deepest = math.prod(extents[label] for label in depth) / target.shortest_product_part
    wanted = int(min(deepest, target.most_product_part_elements // max(y.size, 1), target.most_sum_chunks))
    if wanted < FEWEST_PARTS or "is_part" in op.attributes or y.stored_as or widened(y.dtype) != y.dtype:
        return None
    outer: list[int] = []  # whole labels, and then a factor of the next
    for cut in depth:
        if extents[cut] > wanted:
            break
        outer, wanted = [*outer, cut], wanted // extents[cut]
    factor, part = max(divisor for divisor in range(1, wanted + 1) if extents[cut] % divisor == 0), max(extents) + 1
    if factor * math.prod(extents[label] for label in outer) == 1:
        return None
    extents = {**extents, part: factor, cut: extents[cut] // factor}
    labels = [(*own[: own.index(cut)], part, *own[own.index(cut) :]) for own in (left, right)]
    first, second = (
        reshape(operand, map(extents.__getitem__, own)) for operand, own in zip(op.inputs, labels, strict=True)
    )
    attributes = {**op.attributes, "labels": (*labels, (*outer, part, *result)), "is_part": True}
    parts = first.apply("Einsum", second, **attributes)
    return [total(parts, range(len(outer) + 1), keepdims=False)]


def _gradients(op: Op, labels: Equation, left: Tensor, right: Tensor, gradient: Tensor) -> list[Tensor]:
    left_labels, right_labels, result = labels
    return [
        einsum_like(op, (result, right_labels, left_labels), gradient, right),
        einsum_like(op, (left_labels, result, right_labels), left, gradient),
    ]


@register
class MatMul(Definition):
    """A matrix product, with NumPy's rules for vectors and broadcasting."""

    magnitude = "moderate"

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        left, right = (tensor.shape for tensor in inputs)
        require(left and right, "it does not take scalars")
        require(left[-1] == right[-2:][0], f"shapes {list(left)} and {list(right)} do not multiply")
        shape = (*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))
        return [Type(shape, common_dtype(inputs))]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [np.matmul(*(array.astype(widened(array.dtype), copy=False) for array in arrays))]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        gradients = _gradients(op, *as_einsum(op), backward.gradient)
        return [reshape(gradient, tensor.shape) for gradient, tensor in zip(gradients, op.inputs, strict=True)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [einsum_like(op, *as_einsum(op))]

    def multiplies(self, op: Op) -> float:
        return op.output.size * op.inputs[0].shape[-1]


def as_einsum(op: Op) -> tuple[Equation, Tensor, Tensor]:
    """Return a MatMul or an Einsum as labels and operands, which lack the axes along which they are broadcast."""
    left, right = op.inputs
    if op.type == "Einsum":
        return op.attributes["labels"], left, right
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    row, column, depth = range(len(batch), len(batch) + 3)

    def labelled(tensor: Tensor, matrix: Shape) -> tuple[Shape, Tensor]:
        outer = tensor.shape[:-2]
        kept = [axis for axis, extent in enumerate(outer, len(batch) - len(outer)) if extent == batch[axis]]
        return (*kept, *matrix), reshape(tensor, (*(batch[axis] for axis in kept), *tensor.shape[-2:]))

    rows, columns = (row,) * (left.rank > 1), (column,) * (right.rank > 1)
    (left_labels, left), (right_labels, right) = labelled(left, (*rows, depth)), labelled(right, (depth, *columns))
    return (left_labels, right_labels, (*range(len(batch)), *rows, *columns)), left, right
