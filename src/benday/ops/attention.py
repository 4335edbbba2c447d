"""Attention in blocks, so that its scores never exist whole.

The op holds the file's own ops, from the first product to the second, as a region. So it means exactly what they do,
on fully masked rows too. It becomes a loop over blocks of the batch, the heads or the queries, and the gradient of
that loop computes each block's scores again.
"""

import math
from collections.abc import Sequence

from benday.ir.definition import Attributes, Definition, register
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import Shape, Type
from benday.ops.compose import concat, move_axis, reshape, take
from benday.ops.control import scan

#: A block's scores and their gradient should stay in cache between its kernels.
BLOCK_ELEMENTS = 1 << 18
FEWEST_QUERIES = 48  # each block of queries packs all the keys again


@register
class Attention(Definition):
    """(queries, keys, values, *masks), all with the rank of the `scores`. Keys have positions last."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [attributes["body"].outputs[0].type]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [_in_blocks(op.attributes["body"], list(op.inputs), op.attributes["scores"], 0)]


def _in_blocks(body: Graph, operands: list[Tensor], scores: Shape, axis: int) -> Tensor:
    """Splits `axis`, and the axes after it if one of its entries is still too large."""
    queries = len(scores) - 2
    if axis > queries or math.prod(scores) <= BLOCK_ELEMENTS:
        return operands[0].graph.inline(body, operands)[0]
    extent = scores[axis]
    size = max(BLOCK_ELEMENTS * extent // math.prod(scores), FEWEST_QUERIES if axis == queries else 1)
    count = extent // size
    if count < 2:
        return _in_blocks(body, operands, scores, axis + 1)
    size = extent // count
    split = [i for i, each in enumerate(operands) if each.shape[axis] > 1 and not (axis == queries and i in (1, 2))]
    shared = [i for i in range(len(operands)) if i not in split]

    def block(given: dict[int, Tensor], length: int) -> Tensor:
        smaller = (*scores[:axis], length, *scores[axis + 1 :])
        return _in_blocks(body, [given[i] for i in range(len(operands))], smaller, axis + 1)

    def stacked(x: Tensor) -> Tensor:
        whole = take(x, {axis: range(count * size)})
        return move_axis(reshape(whole, (*x.shape[:axis], count, size, *x.shape[axis + 1 :])), axis, 0)

    def step(_: list[Tensor], rows: list[Tensor], fixed: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [], [block(dict(zip((*split, *shared), (*rows, *fixed), strict=True)), size)]

    _, (stack,) = scan(count, [], [stacked(operands[i]) for i in split], [operands[i] for i in shared], step)
    stack = move_axis(stack, 0, axis)
    parts = [reshape(stack, (*stack.shape[:axis], count * size, *stack.shape[axis + 2 :]))]
    if rest := range(count * size, extent):
        parts.append(block({i: take(x, {axis: rest}) if i in split else x for i, x in enumerate(operands)}, len(rest)))
    return concat(parts, axis)
