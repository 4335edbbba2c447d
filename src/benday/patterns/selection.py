"""Moves the choice of some tokens ahead of the work on all of them, so that only those are computed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from benday.ir.graph import Op, Tensor
from benday.ir.types import INT32
from benday.ops.arrays.contraction import PRODUCTS, as_einsum
from benday.ops.arrays.random import dropout_at
from benday.ops.compose import cast, einsum, expand, iota, reshape, take, transpose
from benday.ops.layers.attention import attend, operands_of
from benday.patterns.matching import only_from
from benday.patterns.rule import Replacement

#: A selection moves if it keeps at most this share of a tensor.
LARGEST_SHARE = {"Slice": 0.5, "Gather": 0.75}


@dataclass(frozen=True)
class _Selection:
    """A choice among the positions of neighbouring axes, such as a batch's rows and their tokens.

    The result keeps its rank: the chosen positions lie along the last of those axes, and the others have length one.
    """

    extents: tuple[int, ...]  # of those axes
    count: int  # of the chosen positions
    along: Callable[[Tensor, int], Tensor]  # makes the choice along one axis, into which they have been flattened

    def axes(self, first: int) -> range:
        return range(first, first + len(self.extents))

    def shape_after(self, shape: tuple[int, ...], first: int) -> tuple[int, ...]:
        return (*shape[:first], *[1] * (len(self.extents) - 1), self.count, *shape[self.axes(first).stop :])

    def of(self, x: Tensor, first: int) -> Tensor:
        """Select from `x`, whose axes from `first` on are the selection's, or broadcast against those."""
        before, after = x.shape[:first], x.shape[self.axes(first).stop :]
        if math.prod(x.shape[axis] for axis in self.axes(first)) == 1:
            return x
        flat = reshape(expand(x, (*before, *self.extents, *after)), (*before, math.prod(self.extents), *after))
        return reshape(self.along(flat, first), self.shape_after(x.shape, first))


class PushSelection(Replacement):
    """A Slice or Gather moves ahead of an op that treats each position along its axis alike.

    A classifier reads one token, and a language model's loss those with labels. For the other tokens, the last layer
    then computes only keys and values, forward and backward.
    """

    roots = ("Slice", "Gather")

    def replacement(self, op: Op) -> Tensor | None:
        x = op.inputs[0]
        if op.priorities or op.scope.phase != "forward" or op.output.rank != x.rank:
            return None
        if not 0 < op.output.size <= LARGEST_SHARE[op.type] * x.size or not (chosen := _selection_by(op)):
            return None
        axis, along = chosen
        count, source = op.output.shape[axis], _sole_source(x)
        if not source:
            return None
        selection, first = _Selection((x.shape[axis],), count, along), axis
        # A loss flattens [batch, tokens] before it picks rows, and the selection then spans both axes.
        if source.type == "Reshape" and len(merged := _axes_before_reshape(source, range(axis, axis + 1))) > 1:
            x, first = source.inputs[0], merged.start
            selection, source = _Selection(x.shape[first : merged.stop], count, along), _sole_source(x)
        if not source:
            return None
        with op.graph.scoped(source.scope):
            selected = _ahead_of(source, first, selection)
        return selected and reshape(selected, op.output.shape)


def _selection_by(op: Op) -> tuple[int, Callable[[Tensor, int], Tensor]] | None:
    """Return the one axis along which the op selects, and a function that does the same along any."""
    if op.type == "Gather":
        return op.attributes["axis"], lambda x, axis: x.apply("Gather", op.inputs[1], axis=axis)
    cuts = _cuts(op)
    if len(cuts) != 1:
        return None
    ((cut_axis, span),) = cuts.items()
    return cut_axis, lambda x, axis: take(x, {axis: span})


def _cuts(op: Op) -> dict[int, range]:
    """Return the ranges of a Slice on those axes that it does not leave as they are."""
    ranges = enumerate(op.attributes["ranges"])
    return {axis: span for axis, span in ranges if span != range(op.inputs[0].shape[axis])}


def _sole_source(x: Tensor) -> Op | None:
    """Return the forward op that makes `x`, if it would be left with no reader once `x` has none."""
    source = only_from(x, x.producer.type) if x.producer else None
    if source is None or source.scope.phase != "forward" or any(output.uses for output in source.outputs[1:]):
        return None
    return source


def _axes_before_reshape(op: Op, axes: range) -> range:
    """Return the fewest axes of a Reshape's operand that become those of its output, or none if no whole axes do."""
    before, after = op.inputs[0].shape, op.output.shape
    sizes = [math.prod(before[:axis]) for axis in range(len(before) + 1)]
    starts = [axis for axis, size in enumerate(sizes) if size == math.prod(after[: axes.start])]
    stops = [axis for axis, size in enumerate(sizes) if size == math.prod(after[: axes.stop])]
    return range(starts[-1], stops[0]) if starts and stops else range(0)


def _ahead_of(op: Op, first: int, selection: _Selection) -> Tensor | None:
    """Compute the selection from the op's output, at its axes from `first` on, by selecting from the operands."""
    axes = selection.axes(first)
    if op.type in ("Transpose", "Reshape", "Slice"):
        return _ahead_of_view(op, first, selection)
    if op.type in PRODUCTS:
        return _ahead_of_product(op, first, selection)
    if op.type == "Attention":
        return _ahead_of_attention(op, selection) if list(axes) == [op.output.rank - 2] else None
    if op.type == "Gather" and axes.stop <= op.attributes["axis"] and op.output.size > op.inputs[0].size:
        # It widens each row, as trainable token rows do to reach the logits.
        return selection.of(op.inputs[0], first).apply("Gather", op.inputs[1], **op.attributes)
    if op.type == "Dropout":
        return _ahead_of_dropout(op, first, selection)
    mixed = op.attributes.get("axes", [op.attributes.get("axis")])
    if not op.definition.is_row_wise or any(axis in mixed for axis in axes):
        return None
    inputs = [_of_broadcast(operand, op.output.rank, first, selection) for operand in op.inputs]
    return op.graph.emit(op.type, *inputs, **op.attributes)


def _of_broadcast(x: Tensor, rank: int, first: int, selection: _Selection) -> Tensor:
    """Select from an operand that broadcasts against a result of that rank."""
    missing = rank - x.rank
    if missing >= selection.axes(first).stop:
        return x
    if missing <= first:
        return selection.of(x, first - missing)
    return selection.of(reshape(x, (1,) * (missing - first) + x.shape), 0)


def _ahead_of_view(op: Op, first: int, selection: _Selection) -> Tensor | None:
    """Select from the operand of a Slice, a Transpose or a Reshape, if that keeps the selection's axes together."""
    x, axes = op.inputs[0], selection.axes(first)
    if op.type == "Slice":  # such as a flip, or a half of a gated layer, whose other reader will want the same tokens
        is_apart = x.size <= 2 * op.output.size and _cuts(op).keys().isdisjoint(axes)
        return take(selection.of(x, first), _cuts(op)) if is_apart else None
    if not (x.producer and len(x.uses) == 1):
        return None  # a view saves nothing by itself
    if op.type == "Transpose":
        permutation = op.attributes["perm"]
        stay_together = [permutation[axis] for axis in axes] == list(selection.axes(permutation[first]))
        return transpose(selection.of(x, permutation[first]), permutation) if stay_together else None
    if not (own := _axes_before_reshape(op, axes)):
        return None
    before = _Selection(x.shape[own.start : own.stop], selection.count, selection.along)
    return reshape(before.of(x, own.start), selection.shape_after(op.output.shape, first))


def _ahead_of_product(op: Op, first: int, selection: _Selection) -> Tensor | None:
    """Select from each operand that has the selection's axes. One that has only some of them prevents that."""
    labels, *operands = as_einsum(op)
    chosen, selected = [labels[2][axis] for axis in selection.axes(first)], []
    for operand, own in zip(operands, labels, strict=False):
        places = [own.index(label) for label in chosen if label in own]
        if places and places != list(selection.axes(places[0])):
            return None
        selected.append(selection.of(operand, places[0]) if places else operand)
    if op.type == "MatMul" and operands == op.inputs:
        return selected[0].apply("MatMul", selected[1])
    return einsum((labels[0], labels[1], labels[2]), *selected)


def _ahead_of_dropout(op: Op, first: int, selection: _Selection) -> Tensor | None:
    """Drop the same elements as the op would have."""
    x, ratio, key = op.inputs
    if ratio.size != 1:
        return None
    end = selection.axes(first).stop
    rows = selection.of(iota(op.graph, x.shape[:end] + (1,) * (x.rank - end)), first)
    counters = rows * math.prod(x.shape[end:]) + iota(op.graph, (1,) * end + x.shape[end:])
    return dropout_at(selection.of(x, first), ratio, key, counters)


def _ahead_of_attention(op: Op, selection: _Selection) -> Tensor:
    """Attend with the chosen queries alone, each of which keeps its place in the band and its dropout mask."""
    form, given, axis = op.attributes["form"], operands_of(op), op.output.rank - 2
    keys, values, rows = given.pop("keys"), given.pop("values"), (*op.output.shape[:-1], 1)
    if form.band and "query_positions" not in given:
        given["query_positions"] = cast(iota(op.graph, rows, axis), INT32)
    if form.dropout and "dropout_rows" not in given:
        given["dropout_rows"] = cast(iota(op.graph, rows), INT32)
    chosen = {role: selection.of(operand, axis) for role, operand in given.items()}
    return attend(chosen.pop("queries"), keys, values, form, **chosen)


RULES = [PushSelection()]
