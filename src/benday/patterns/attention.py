"""Finds attention in each exporter's spelling of it: a product, steps around a softmax, and a product with the values.

The steps are replayed on a description of the op, so they may come in any order that it can express. What it cannot
express stays as plain ops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from benday.ir.graph import Op, Tensor
from benday.ir.target import Target
from benday.ir.types import INT32, Shape, broadcast_shapes, is_float, widened
from benday.ops.arrays.contraction import PRODUCTS, as_einsum
from benday.ops.compose import expand, reshape, squeeze, transpose, where, widen
from benday.ops.layers.attention import Form, attend
from benday.patterns.edit import Edit
from benday.patterns.matching import both_ways, made_by, only_from
from benday.patterns.rule import Replacement, Rule, Stage

MOST_STEPS = 16
#: A wide head is worth its kernel if it has this many queries for each of its features.
QUERIES_PER_FEATURE = 8
#: The ops that scores may go through, and the operands by which they can come in.
STEPS: dict[str, Shape] = {"Add": (0, 1), "Mul": (0, 1), "Where": (1, 2)}
STEPS |= dict.fromkeys(("Sub", "Div", "Tanh", "Cast", "Reshape", "Softmax", "Dropout"), (0,))

Step = tuple[Op, int]


def _path(tensor: Tensor, most: int = MOST_STEPS, needs_softmax: bool = True, readers: int = 1) -> list[Step] | None:
    """Return the first product and the steps from it to the tensor, provided nothing else reads what they make."""
    op = made_by(tensor, *STEPS, *PRODUCTS) if most and len({reader for reader, _ in tensor.uses}) == readers else None
    if op is None or not is_float(tensor.dtype):
        return None
    if op.type in PRODUCTS:
        return None if needs_softmax else [(op, 0)]
    for position in STEPS[op.type]:
        scores = op.inputs[position]
        is_whole = scores.size == tensor.size and scores.shape[-2:] == tensor.shape[-2:]
        if is_whole and op.inputs.count(scores) == 1:
            path = _path(scores, most - 1, needs_softmax and op.type != "Softmax", 1 + _replaces_nan(op, position))
            if path:
                return [*path, (op, position)]
    return None


def _replaces_nan(op: Op, position: int) -> bool:
    """Return whether the op is where(isnan(x), 0, x), with x at `position`."""
    test = only_from(op.inputs[0], "IsNaN") if op.type == "Where" and position == 2 else None
    return bool(test and test.inputs[0] is op.inputs[2] and op.inputs[1].uniform_value == 0)


def _arranged(x: Tensor, labels: Sequence[int], wanted: Sequence[int], leading: Shape) -> Tensor:
    """Return `x` with its axes in the order `wanted`, and repeated along the leading ones that it lacks."""
    x = transpose(x, [labels.index(label) for label in wanted if label in labels])
    present = (extent if label in labels else 1 for label, extent in zip(wanted, leading, strict=False))
    return expand(reshape(x, (*present, *x.shape[-2:])), (*leading, *x.shape[-2:]))


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    if op := only_from(x, "Mul", "Div"):
        for own, other in both_ways(op)[: 2 if op.type == "Mul" else 1]:
            if own.type == x.type and other.uniform_value:
                return own, other.uniform_value if op.type == "Mul" else 1 / other.uniform_value
    return x, 1


def _segments(chosen: Tensor) -> list[Tensor] | None:
    """Return the segment ids as a column and a row, if the mask says which of those are equal."""
    view = made_by(chosen, "Reshape")
    test = made_by(view.inputs[0] if view else chosen, "Equal")
    if not test or test.output.shape != chosen.shape[-2:] or test.inputs[0].dtype != INT32:
        return None
    rows, columns = test.output.shape
    return list(test.inputs) if [ids.shape for ids in test.inputs] == [(rows, 1), (1, columns)] else None


class _Description:
    """An attention op in the making. Each method takes a step into it, and says whether it could."""

    def __init__(self, queries: Tensor, keys: Tensor, scale: float) -> None:
        self.queries, self.keys, self.form = queries, keys, Form(scale)
        self.operands: dict[str, Tensor] = {}
        self.is_normalized = False

    @staticmethod
    def starting_at(product: Op) -> _Description | None:
        (left, right, result), first, second = as_einsum(product)
        if len(result) < 2:
            return None
        sides = sorted(((left, first), (right, second)), key=lambda side: result[-2] not in side[0])
        (of_queries, queries), (of_keys, keys), depth = *sides, [label for label in left if label not in result]
        if len(depth) != 1 or result[-1] in of_queries or result[-2] in of_keys:
            return None
        (queries, one), (keys, other), leading = _unscaled(queries), _unscaled(keys), product.output.shape[:-2]
        queries = _arranged(queries, of_queries, (*result[:-1], *depth), leading)
        return _Description(queries, _arranged(keys, of_keys, (*result[:-2], result[-1], *depth), leading), one * other)

    @property
    def _is_masked(self) -> bool:
        return bool(self.operands)

    def spread(self, x: Tensor, leading: Shape) -> Tensor:
        """Reshape an operand of a step to the op's leading axes, where the step's scores have other `leading` ones."""
        x = reshape(x, (1,) * (len(leading) + 2 - x.rank) + x.shape)
        if leading == (own := self.queries.shape[:-2]):
            return x
        if x.size == math.prod(x.shape[-2:]):
            return reshape(x, x.shape[-2:])
        return reshape(expand(x, (*leading, *x.shape[-2:])), (*own, *x.shape[-2:]))

    def take(self, op: Op, position: int) -> bool:
        leading = op.output.shape[:-2]
        if op.type == "Cast":
            return widened(op.output.dtype) == widened(self.queries.dtype)
        if op.type == "Reshape":
            if not self._is_masked:
                self.queries, self.keys = (reshape(x, (*leading, *x.shape[-2:])) for x in (self.queries, self.keys))
            return True
        if op.type == "Where":
            if _replaces_nan(op, position):
                self.form = replace(self.form, zero_for_nan=True)
                return self.is_normalized
            condition, other = (self.spread(op.inputs[index], leading) for index in (0, 3 - position))
            return self._select(condition if position == 1 else condition.apply("Not"), widen(other))
        if self.is_normalized:
            return op.type == "Dropout" and self._drop(*op.inputs[1:])
        if op.type == "Softmax":
            self.is_normalized = True
            return bool(op.attributes["axis"] == op.output.rank - 1)
        if op.type == "Tanh":
            is_plain, self.form = not self._is_masked and not self.form.cap, replace(self.form, cap=1)
            return is_plain
        if op.type == "Dropout":
            return False
        other = widen(self.spread(op.inputs[1 - position], leading))
        if op.type in ("Add", "Sub"):
            return self._shift(other if op.type == "Add" else -other)
        number = other.uniform_value
        return bool(number) and self._scale(number if op.type == "Mul" else 1 / number)

    def _update(self, change: Callable[[Tensor], Tensor]) -> None:
        self.operands |= {
            role: change(self.operands[role]) for role in ("bias", "offset", "fill") if role in self.operands
        }

    def _scale(self, factor: float) -> bool:
        self.form = replace(self.form, scale=self.form.scale * factor, cap=self.form.cap * factor)
        self._update(lambda x: x * factor)
        return 0 < factor < math.inf

    def _shift(self, term: Tensor) -> bool:
        role = min(("bias", "offset"), key=lambda role: self._growth(role, term))
        for shifted in ("fill", role):
            if shifted in self.operands:
                self.operands[shifted] += term
        self.operands.setdefault(role, term)
        return True

    def _growth(self, role: str, term: Tensor) -> int:
        """Return how many elements the term's sum with that operand would have, beyond the larger of the two."""
        shape = self.operands.get(role, term).shape
        return math.prod(broadcast_shapes(shape, term.shape)) - max(math.prod(shape), term.size)

    def _select(self, chosen: Tensor, other: Tensor) -> bool:
        operands = self.operands
        if self.is_normalized:
            operands["keep"] = operands["keep"].apply("And", chosen) if "keep" in operands else chosen
            return bool(other.uniform_value == 0)
        if other.uniform_value == -math.inf and "key_segments" not in operands and (segments := _segments(chosen)):
            operands |= dict(zip(("query_segments", "key_segments"), segments, strict=True))
            return True
        if "mask" in operands:
            chosen, other = operands["mask"].apply("And", chosen), where(chosen, operands["fill"], other)
        operands |= {"mask": chosen, "fill": other}
        return "key_segments" not in operands or other.uniform_value == -math.inf

    def _drop(self, ratio: Tensor, key: Tensor) -> bool:
        if self.form.dropout or not ratio.uniform_value:
            return False
        self.form, self.operands["key"] = replace(self.form, dropout=ratio.uniform_value), key
        return True


def _is_worth_a_kernel(queries: int, head_width: int, target: Target) -> bool:
    """Return whether the target's attention kernel beats plain ops, for so many queries in each head."""
    is_narrow = head_width <= max(target.widest_head, queries // QUERIES_PER_FEATURE)
    return is_narrow and queries >= target.fewest_attention_queries


class ExpandSmallAttention(Rule):
    """Turns an attention op into plain ops where the kernel is not worth it, as for the one query of a decode step."""

    stage = Stage.CLEANING
    roots = ("Attention",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        queries, _, values = op.inputs[:3]
        if not _is_worth_a_kernel(queries.shape[-2], max(queries.shape[-1], values.shape[-1]), edit.target):
            edit.replace(op, op.definition.decompose(op) or ())


class RecognizeAttention(Rule):
    """Replaces a product, the steps around a softmax and a product with the values by one `Attention` op."""

    stage = Stage.BLOCKING
    roots = PRODUCTS

    def rewrite(self, op: Op, edit: Edit) -> None:
        weights = op.inputs[0]
        path = _path(weights) if op.scope.phase == "forward" and weights.rank >= 2 and op.output.size else None
        found = _Description.starting_at(path[0][0]) if path and weights.size else None
        if not path or not found or not found.queries.size or not all(found.take(*step) for step in path[1:]):
            return
        (left, right, result), as_given, values = as_einsum(op)
        features = [label for label in right if label not in left]
        if as_given is not weights or len(features) != 1 or set(result) != {*left[:-1], *features} or left[-2] in right:
            return
        widest = max(found.queries.shape[-1], values.shape[right.index(features[0])])
        if not _is_worth_a_kernel(weights.shape[-2], widest, edit.target) or values.dtype != found.queries.dtype:
            return
        values = _arranged(values, right, (*left[:-2], left[-1], *features), weights.shape[:-2])
        values = reshape(values, (*found.keys.shape[:-1], values.shape[-1]))
        y = reshape(
            attend(found.queries, found.keys, values, found.form, **found.operands),
            (*weights.shape[:-1], values.shape[-1]),
        )
        edit.replace(op, [transpose(y, map((*left[:-1], *features).index, result))])


class GroupHeads(Replacement):
    """Finds grouped-query attention, so that no repeated copy of its keys and values is made or kept."""

    stage = Stage.BLOCKING
    roots = ("Attention",)

    def replacement(self, op: Op) -> Tensor | None:
        keys, values = map(self._unrepeated, op.inputs[1:3])
        if not keys or not values or keys.shape[:-1] != values.shape[:-1]:
            return None
        return op.inputs[0].apply("Attention", keys, values, *op.inputs[3:], **op.attributes)

    @staticmethod
    def _unrepeated(x: Tensor) -> Tensor | None:
        merging = made_by(x, "Reshape")
        repeating = made_by(merging.inputs[0], "Expand") if merging and x.rank > 2 else None
        if not repeating or repeating.output.rank != x.rank + 1:
            return None
        source, (*outer, heads, group, rows, width) = repeating.inputs[0], repeating.output.shape
        fits = source.shape == (*outer, heads, 1, rows, width) and x.shape == (*outer, heads * group, rows, width)
        return squeeze(source, -3) if fits and group > 1 else None


RULES: list[Rule] = [ExpandSmallAttention(), RecognizeAttention(), GroupHeads()]
