"""Attention in blocks, so that its scores never exist whole.

The op holds the file's own ops, from the first product to the second, as a region. So it means exactly what they do,
on fully masked rows too. It becomes a loop over blocks of the batch, the heads or the queries, and the gradient of
that loop computes each block's scores again. A block leaves out the trailing keys that are masked for all its queries.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from benday.base.sizes import round_up
from benday.ir.definition import Attributes, Definition, register
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import INT32, Shape, Type
from benday.ops.compose import concat, iota, move_axis, reduce, reshape, take, where
from benday.ops.control import branch, scan

#: A block's scores and their gradient should stay in cache between its kernels.
BLOCK_ELEMENTS = 1 << 18
FEWEST_QUERIES = 48  # each block of queries packs all the keys again
#: A block can stop at each quarter of the keys, and each stop has its own kernels, so only long rows are worth it.
FEWEST_KEYS_TO_SKIP = 256
STOPS = 4
#: A key whose mask is this far below its row's highest has the weight zero, whatever finite scores a model makes.
HOPELESS = 1e30


@register
class BlockedAttention(Definition):
    """(queries, keys, values, *masks), all with the rank of the `scores`. Keys have positions last.

    `body` computes it. `bias`, unless it is None, gives what the masks add to the scores before the softmax.
    """

    magnitude = "moderate"
    holds_templates = True

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [attributes["body"].outputs[0].type]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        body, bias, scores = (op.attributes[key] for key in ("body", "bias", "scores"))
        may_skip = bias is not None and bias.outputs[0].shape[-1:] >= (FEWEST_KEYS_TO_SKIP,)
        return [_Blocks(body, bias if may_skip else None, scores, tuple(range(len(scores) - 1))).build(op.inputs)]

    def multiplies(self, op: Op) -> float:
        return 2 * math.prod(op.attributes["scores"]) * op.output.shape[-1]


@dataclass(frozen=True)
class _Blocks:
    body: Graph
    bias: Graph | None  # until the keys have been cut
    scores: Shape
    axes: Shape  # those that may still be split

    def _with_extent(self, axis: int, extent: int) -> "_Blocks":
        scores = (*self.scores[:axis], extent, *self.scores[axis + 1 :])
        return replace(self, scores=scores, axes=tuple(each for each in self.axes if each != axis))

    def build(self, operands: Sequence[Tensor]) -> Tensor:
        """The axes along which the masks vary are split first, then the keys are cut, then the rest is split."""
        varying = [axis for axis in self.axes if self.bias and self.bias.outputs[0].shape[axis] > 1]
        if self.bias and not varying:
            keys = self.scores[-1]
            stops = [min(round_up(keys * part // STOPS, 16), keys) for part in range(1, STOPS)]
            return replace(self, bias=None)._cut([_reach(self.bias, operands[3:]), *operands], [*stops, keys])
        if not varying and (not self.axes or math.prod(self.scores) <= BLOCK_ELEMENTS):
            return operands[0].graph.inline(self.body, operands)[0]
        axis = (varying or self.axes)[0]
        extent, is_queries = self.scores[axis], axis == len(self.scores) - 2
        size = BLOCK_ELEMENTS * extent // math.prod(self.scores)
        if is_queries and varying:  # as under a causal mask
            size = min(extent // (2 * STOPS), 256)
        count = extent // max(size, FEWEST_QUERIES if is_queries else 1)
        return self._split(operands, axis, count) if count > 1 else self._with_extent(axis, extent).build(operands)

    def _cut(self, given: list[Tensor], stops: list[int]) -> Tensor:
        """Branches to the first of `stops` that covers the reach, which comes before the operands."""
        if half := len(stops) // 2:
            arms = (lambda own: [self._cut(own, stops[:half])]), (lambda own: [self._cut(own, stops[half:])])
            return branch(given[0].apply("LessOrEqual", stops[half - 1]), given, *arms)[0]
        (_, queries, keys, values, *masks), last, kept = given, len(self.scores) - 1, range(stops[0])
        masks = [take(each, {last: kept}) if each.shape[last] > 1 else each for each in masks]
        operands = [queries, take(keys, {last: kept}), take(values, {last - 1: kept}), *masks]
        return self._with_extent(last, len(kept)).build(operands)

    def _split(self, operands: Sequence[Tensor], axis: int, count: int) -> Tensor:
        extent = self.scores[axis]
        size, whole = extent // count, (1, 2) if axis == len(self.scores) - 2 else ()  # all queries meet all keys
        split = [i for i, each in enumerate(operands) if each.shape[axis] > 1 and i not in whole]
        shared = [i for i in range(len(operands)) if i not in split]

        def stacked(x: Tensor) -> Tensor:
            blocks = reshape(take(x, {axis: range(count * size)}), (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
            return move_axis(blocks, axis, 0)

        def step(_: list[Tensor], rows: list[Tensor], fixed: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            given = dict(zip((*split, *shared), (*rows, *fixed), strict=True))
            return [], [self._with_extent(axis, size).build([given[i] for i in range(len(operands))])]

        _, (stack,) = scan(count, [], [stacked(operands[i]) for i in split], [operands[i] for i in shared], step)
        stack = move_axis(stack, 0, axis)
        parts = [reshape(stack, (*stack.shape[:axis], count * size, *stack.shape[axis + 2 :]))]
        if rest := range(count * size, extent):
            last = [take(x, {axis: rest}) if i in split else x for i, x in enumerate(operands)]
            parts.append(self._with_extent(axis, len(rest)).build(last))
        return concat(parts, axis)


def _reach(bias: Graph, masks: Sequence[Tensor]) -> Tensor:
    """One past the last key that has any weight. A fully masked row has no key below another, so it keeps them all."""
    (added,) = masks[0].graph.inline(bias, masks)
    is_hopeless = added.apply("Less", reduce("ReduceMax", added, [-1]) - HOPELESS)
    return reduce("ReduceMax", where(is_hopeless, 0, iota(added.graph, added.shape, -1, INT32) + 1), keepdims=False)
