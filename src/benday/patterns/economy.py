"""Rules that avoid computing or storing what a step can do without."""

import math
from collections.abc import Callable

from benday.ir.graph import Graph, Op, Tensor, ancestors
from benday.ir.types import INT64
from benday.ops.attention import BLOCK_ELEMENTS
from benday.ops.compose import einsum, full, iota, reshape, take, transpose
from benday.ops.contraction import as_einsum
from benday.ops.elementwise import Elementwise
from benday.patterns.edit import Edit
from benday.patterns.matching import made_by, only_from
from benday.patterns.pattern import Replacement, Rule, Stage

Selector = Callable[[Tensor, int], Tensor]
MOST_OPS_IN_ATTENTION = 12
#: A sparse gradient pays once the table has this many rows for each index.
ROWS_PER_INDEX = 4


class PushSelection(Replacement):
    """A Slice or Gather moves ahead of an op that treats each position along its axis alike.

    A classifier reads one token, so this leaves most of its last layer uncomputed, forward and backward.
    """

    roots = ("Slice", "Gather")

    def replacement(self, op: Op) -> Tensor | None:
        x = op.inputs[0]
        source = only_from(x, x.producer.type) if x.producer else None
        if source is None or op.priorities or op.scope.phase != "forward" or source.scope.phase != "forward":
            return None
        if op.output.rank != x.rank or not 0 < op.output.size <= x.size // 2 or any(t.uses for t in source.outputs[1:]):
            return None
        if op.type == "Gather":
            return _ahead_of(source, op.attributes["axis"], lambda t, axis: t.apply("Gather", op.inputs[1], axis=axis))
        cuts = [(axis, each) for axis, each in enumerate(op.attributes["ranges"]) if each != range(x.shape[axis])]
        return _ahead_of(source, cuts[0][0], lambda t, axis: take(t, {axis: cuts[0][1]})) if len(cuts) == 1 else None


def _ahead_of(op: Op, axis: int, select: Selector) -> Tensor | None:
    """The op's output with `select` applied along `axis`, by applying it to the operands."""
    y, x = op.output, op.inputs[0] if op.inputs else op.output
    if op.type in ("Transpose", "Reshape") and not (x.producer and len(x.uses) == 1):
        return None  # a view saves nothing by itself
    if op.type == "Transpose":
        return transpose(select(x, op.attributes["perm"][axis]), op.attributes["perm"])
    if op.type == "Reshape":
        same = (
            a
            for a in range(x.rank)
            if (math.prod(x.shape[:a]), x.shape[a]) == (math.prod(y.shape[:axis]), y.shape[axis])
        )
        chosen = next((select(x, each) for each in same), None)
        return chosen and reshape(
            chosen, (*y.shape[:axis], y.shape[axis] * chosen.size // y.size, *y.shape[axis + 1 :])
        )
    if op.type in ("MatMul", "Einsum"):
        return _ahead_of_product(op, axis, select)
    mixed = op.attributes.get("axes", [op.attributes.get("axis")])
    row_wise = op.type in ("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization") and axis not in mixed
    if not (row_wise or op.type in ("Gelu", "Silu", "Sum") or isinstance(op.definition, Elementwise)):
        return None
    own_axes = [axis - y.rank + each.rank for each in op.inputs]
    inputs = [
        select(t, own) if own >= 0 and t.shape[own] > 1 else t for t, own in zip(op.inputs, own_axes, strict=True)
    ]
    return op.graph.emit(op.type, *inputs, **op.attributes)


def _ahead_of_product(op: Op, axis: int, select: Selector) -> Tensor:
    labels, first, second = as_einsum(op)
    operands = [first, second]
    label = labels[2][axis]
    left, right = (select(t, own.index(label)) if label in own else t for t, own in zip(operands, labels, strict=False))
    if op.type == "MatMul" and operands == op.inputs:
        return left.apply("MatMul", right)
    return einsum((labels[0], labels[1], labels[2]), left, right)


class RecognizeAttention(Replacement):
    """A product, elementwise ops around a softmax along the keys, and a product with the values.

    Whatever scales, masks and mends the scores is kept as it is, so every exporter's spelling is covered. Scores that
    fit in a block or two are left alone.
    """

    stage = Stage.BLOCKING
    roots = ("MatMul",)

    def replacement(self, op: Op) -> Tensor | None:
        weights, values = op.inputs
        scores = weights.shape
        if weights.size <= 2 * BLOCK_ELEMENTS or op.scope.phase != "forward" or not 2 <= values.rank <= len(scores):
            return None
        inner = self._between_products(weights)
        if inner is None or op.output.shape[:-1] != scores[:-1]:
            return None
        (queries, keys), made = inner[0].inputs, {each.output for each in inner}
        if any(reader not in (*inner, op) for each in made for reader, _ in each.uses) or values in made:
            return None
        others = dict.fromkeys(each for member in inner[1:] for each in member.inputs if each not in made)
        masks = [each for each in others if each.size != 1 or each.value is None]
        operands = [reshape(t, (1,) * (len(scores) - t.rank) + t.shape) for t in (queries, keys, values, *masks)]

        body = Graph(op.scope)
        own_queries, own_keys, own_values, *own_masks = (body.add_input(each.type) for each in operands)
        copies = {each: body.constant(each.value) for each in others if each not in masks}
        copies |= dict(zip(masks, own_masks, strict=True)) | {inner[0].output: own_queries.apply("MatMul", own_keys)}
        for member in inner[1:]:
            copies[member.output] = body.emit(
                member.type, *(copies[each] for each in member.inputs), **member.attributes
            )
        body.add_outputs([copies[weights].apply("MatMul", own_values)])
        return op.graph.emit("Attention", *operands, body=body, scores=scores)

    @staticmethod
    def _between_products(weights: Tensor) -> list[Op] | None:
        """The first product, and then the ops that lead from it to the weights."""
        found: list[Op] = []

        def is_on_scores(op: Op) -> bool:
            kind = isinstance(op.definition, Elementwise) or op.type in ("Softmax", "MatMul")
            feeds_product = any(each.type == "MatMul" and op.output in each.inputs for each in found)
            fits = kind and op.output.shape == weights.shape and made_by(op.output, op.type) and not feeds_product
            if fits and len(found) <= MOST_OPS_IN_ATTENTION:
                found.append(op)
            return op in found

        ops = ancestors([weights], within=is_on_scores)
        products, softmaxes = ([op for op in ops if op.type == kind] for kind in ("MatMul", "Softmax"))
        if len(products) != 1 or [op.attributes["axis"] for op in softmaxes] != [weights.rank - 1]:
            return None
        on_path = {products[0].output}
        for op in ops:  # the others only build a mask
            on_path.update(op.outputs if on_path.intersection(op.inputs) else ())
        is_matrix_product = min(each.rank for each in products[0].inputs) >= 2
        return (
            [op for op in ops if op.output in on_path] if is_matrix_product and softmaxes[0].output in on_path else None
        )


class SparseGradient(Rule):
    """An embedding's gradient is kept as the rows that the batch touched, and the update looks each row up in those."""

    stage = Stage.FOLDING
    roots = ("ScatterAdd",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        (base, index, updates), dense, graph = op.inputs, op.output, op.graph
        readers = list(dense.uses)
        is_sparse = (
            base.uniform_value == 0 and op.attributes["axis"] == 0 and 0 < index.size * ROWS_PER_INDEX <= base.shape[0]
        )
        if not is_sparse or op.scope.phase != "backward" or dense.rank < 2:
            return
        if any(
            reader.scope.phase != "update" or reader.definition.is_view or reader is graph.sink for reader, _ in readers
        ):
            return
        # Each row of the table gets the slot of its last occurrence, or the slot of zeros.
        numbers = iota(graph, index.shape) + 1
        slots = full(graph, base.shape[:1], 0, INT64).apply("ScatterMax", index, numbers, axis=0)
        empty = full(graph, (index.size + 1, *base.shape[1:]), 0, base.dtype)
        rows = empty.apply("ScatterAdd", slots.apply("Gather", index, axis=0), updates, axis=0)
        for reader, position in readers:  # one lookup per pass over the gradient, or it would be stored between them
            with graph.scoped(reader.scope):
                edit.reroute(reader, position, rows.apply("Gather", slots, axis=0, reader=reader.name))


RULES: list[Rule] = [PushSelection(), RecognizeAttention(), SparseGradient()]
