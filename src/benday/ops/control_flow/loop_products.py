"""What loops do about products: keep some for the gradient, move others out, and pack a fixed operand once."""

from collections.abc import Mapping

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.target import Target
from benday.ir.types import is_float
from benday.ops.arrays.contraction import PRODUCTS, as_einsum, einsum_like
from benday.ops.compose import move_axis
from benday.ops.control_flow.packed_matrices import PACKED_RUN


def _after_additions(tensor: Tensor) -> Tensor:
    readers = [op for op, _ in tensor.uses]
    is_only_added = len(readers) == 1 and readers[0].type == "Add" and readers[0].output.type == tensor.type
    return _after_additions(readers[0].output) if is_only_added else tensor


def worth_keeping(body: Graph, budget: int) -> list[Tensor]:
    """Choose results of the body's products to keep for the gradient, together at most `budget` elements.

    One that is only added to something gives way to that sum, whose other term then need not be kept.
    """
    kept: dict[Tensor, None] = {}
    for op in body.ordered():
        if op.definition.multiplies(op) and is_float(op.output.dtype):
            result = _after_additions(op.output)
            if result not in kept and result.size <= budget:
                kept[result], budget = None, budget - result.size
    return list(kept)


def _passes_sums(op: Op) -> bool:
    """Return whether the op is additive: applied to sums, it gives the sum of its results on the terms."""
    return op.type in ("Reshape", "Transpose", "Add", "Sum") or (op.type == "Pad" and op.attributes["value"] == 0)


def factors_of(term: Tensor) -> list[Tensor]:
    """Return the operands of the shallow products that a term is made of, or none if it is anything else.

    Summed over a loop, such products are one deep product of their stacked operands, which is several times as fast.
    """
    op = term.producer
    if op and op.type == "Einsum":
        return list(op.inputs) if sum(operand.size for operand in op.inputs) <= term.size else []
    parts = list(map(factors_of, op.inputs)) if op and _passes_sums(op) else []
    return [factor for part in parts for factor in part] if all(parts) else []


def sum_over_loop(term: Tensor, stacks: Mapping[Tensor, Tensor]) -> Tensor:
    """Compute the term's sum over all iterations outside the loop, from the stack of each of its factors."""
    op = term.producer
    assert op is not None
    if op.type != "Einsum":
        first, *others = (sum_over_loop(operand, stacks) for operand in op.inputs)
        return first.apply(op.type, *others, **op.attributes)
    left, right, result = op.attributes["labels"]
    iteration = max((*left, *right), default=0) + 1
    labels = (iteration, *left), (iteration, *right), result
    return einsum_like(op, labels, *(stacks[operand] for operand in op.inputs))


def _outside(tensor: Tensor, fixed: Mapping[Tensor, Tensor]) -> Tensor | None:
    """Return the same tensor outside the loop if it is a fixed input or a view of one, else None."""
    if (op := tensor.producer) and op.definition.is_view and (source := _outside(op.inputs[0], fixed)):
        return source.apply(op.type, **op.attributes)
    return fixed.get(tensor)


def with_panels(body: Graph, fixed: Mapping[Tensor, Tensor], budget: int, target: Target) -> list[Tensor]:
    """Make the body's products read fixed matrices from new inputs, which are packed outside the loop. Return those.

    `fixed` has the loop's operand for each of the body's fixed inputs. The copies have at most `budget` elements.
    """
    made = []
    for op in [op for op in body.ordered() if op.type in PRODUCTS]:
        with body.scoped(op.scope):
            (left, right, result), x, matrix = as_einsum(op)
            if len(right) != 2 or not result or set(right) - set(left) != {result[-1]} or set(right) <= set(result):
                continue
            column, columns = result[-1], op.output.shape[-1]
            depth = right[1 - right.index(column)]
            is_plain = left == (*result[:-1], depth) and x.dtype in target.product_types and x.shape[-1] > 1
            is_worth_it = is_plain and PACKED_RUN < columns < op.output.size <= columns * target.most_rows_for_panels
            if (
                not (is_worth_it and 0 < matrix.size <= budget)
                or columns % PACKED_RUN
                or not (outside := _outside(matrix, fixed))
            ):
                continue
            budget -= matrix.size
            form = {"rows": op.output.size // columns, "columns": columns, "rounds": "rounds_to" in op.attributes}
            made.append(move_axis(outside, right.index(column), 1).apply("PackPanels", **form))
            body.substitute(op.output, x.apply("MatMulPanels", body.add_input(made[-1].type), **form))
    body.prune()
    return made
