"""Matrix products and determinants."""

import re
from collections import Counter

from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, FLOAT64, INT64, broadcast_shapes, is_float, require
from benday.ops.arrays.reductions import best_position
from benday.ops.compose import cast, einsum, full, iota, move_axis, reshape, total, transpose, where, widen
from benday.ops.control_flow.loops import scan


@converts("MatMul")
def matmul(node: OnnxNode) -> Tensor:
    return node.x.apply("MatMul", node.input(1))


@converts("Gemm")
def gemm(node: OnnxNode) -> Tensor:
    a, b, c = node.x, node.input(1), node.optional(2)
    require(b.rank == 2 and (a.rank == 2 or node.opset >= 29), "its operands must be matrices")
    a = move_axis(a, -1, -2) if node["transA"] and a.rank > 1 else a
    y = _scaled(a.apply("MatMul", move_axis(b, 0, 1) if node["transB"] else b), node["alpha"])
    if c is None or node["beta"] == 0:
        return y
    require(broadcast_shapes(y.shape, c.shape) == y.shape, f"its bias does not fit the product's shape {list(y.shape)}")
    return y + _scaled(c, node["beta"])


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if is_float(x.dtype) else cast(cast(x, FLOAT64) * factor, x.dtype)


Labels = list[str]


def _parse(equation: str, operands: list[Tensor]) -> tuple[list[Labels], Labels]:
    """Return the labels of each operand and of the result. An ellipsis becomes numbers, counted from its last axis."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    is_sound = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, result))
    require(is_sound and len(terms) == len(operands), f"{equation!r} is no equation for {len(operands)} operands")

    def spelled(term: str, hidden: int) -> Labels:
        head, ellipsis, tail = term.partition("...")
        return [*head, *map(str, reversed(range(hidden if ellipsis else 0))), *tail]

    inputs = [spelled(term, x.rank - len(term) + 3) for term, x in zip(terms, operands, strict=True)]
    require([len(labels) for labels in inputs] == [x.rank for x in operands], f"{equation!r} does not fit their ranks")
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        result = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = spelled(result, sum(label.isdigit() for label in counts))
    require(len(set(output) & set(counts)) == len(output), f"the result of {equation!r} has a new or repeated label")
    return inputs, output


def _narrowed(x: Tensor, labels: Labels, needed: set[str]) -> tuple[Tensor, Labels]:
    """Drop axes of length one, take the diagonal for a repeated label, and sum over labels that are not needed."""
    summed = []
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            require(x.shape[first] == x.shape[axis], f"the axes labelled {label} differ")
            x = where(iota(x.graph, x.shape, first).apply("Equal", iota(x.graph, x.shape, axis)), x, 0)
        if first != axis or label not in needed:
            summed.append(axis)
    x = total(x, summed)
    kept = [axis for axis, extent in enumerate(x.shape) if extent != 1]
    return reshape(x, (x.shape[axis] for axis in kept)), [labels[axis] for axis in kept]


@converts("Einsum")
def einstein_sum(node: OnnxNode) -> Tensor:
    """Convert an Einsum by multiplying its operands from left to right."""
    inputs, output = _parse(node["equation"], node.operands)
    long = [
        {label for label, extent in zip(labels, x.shape, strict=True) if extent != 1}
        for labels, x in zip(inputs, node.operands, strict=True)
    ]
    y, own = _narrowed(node.x, inputs[0], set(output).union(*long[1:]))
    for position in range(1, len(inputs)):
        later = set(output).union(*long[position + 1 :])
        x, theirs = _narrowed(node.input(position), inputs[position], later | set(own))
        both = list(dict.fromkeys((*own, *theirs)))
        kept = [label for label in dict.fromkeys((*output, *both)) if label in later and label in both]
        y, own = einsum((map(both.index, own), map(both.index, theirs), map(both.index, kept)), y, x), kept
    ordered = transpose(y, (own.index(label) for label in output if label in own))
    return reshape(ordered, (y.shape[own.index(label)] if label in own else 1 for label in output))


@converts("Det")
def determinant(node: OnnxNode) -> Tensor:
    """Compute determinants by elimination with full pivoting.

    A zero pivot then comes last, and the gradient holds for singular matrices.
    """
    x = widen(node.x)
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], "its matrices are not square")
    batch, size, square = x.shape[:-2], x.shape[-1], (-2, -1)

    def step(carried: list[Tensor], _: list[Tensor], __: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        matrix, product, *open_lines = carried
        flat = (*batch, 1, size * size)
        among = reshape(open_lines[0].apply("And", open_lines[1]), flat)
        place = best_position(reshape(matrix.apply("Abs"), flat), -1, among=among)
        chosen, swaps = [], place.like(0)
        for axis, line, is_open in zip(square, (place / size, place.apply("Remainder", size)), open_lines, strict=True):
            numbers = iota(matrix.graph, matrix.shape, axis)
            chosen.append(numbers.apply("Equal", line))
            swaps = swaps + total(cast(is_open.apply("And", numbers.apply("Less", line)), INT64), [axis])
        row, column = (total(where(tensor, matrix, 0), [axis]) for tensor, axis in zip(chosen, square, strict=True))
        pivot = total(where(chosen[1], row, 0), [-1])
        rest = matrix - column * (row / where(pivot.apply("Equal", 0), 1, pivot))
        signed = where(swaps.apply("Remainder", 2).apply("Equal", 0), pivot, -pivot)
        return [rest, product * signed, *(where(a, False, b) for a, b in zip(chosen, open_lines, strict=True))], []

    lines = (full(node.graph, (*batch, *shape), True, BOOL) for shape in ((size, 1), (1, size)))
    one = full(node.graph, (*batch, 1, 1), 1, x.dtype)
    return cast(reshape(scan(size, [x, one, *lines], [], [], step)[0][1] if size else one, batch), node.x.dtype)
