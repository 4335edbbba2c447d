"""Rules that avoid computing or storing what a step can do without."""

import math

import numpy as np

from benday.ir.graph import Op, Tensor
from benday.ir.types import FLOAT32, INT64, is_float
from benday.ops.compose import full, iota, reshape, where
from benday.ops.layers.winograd import tile_counts
from benday.patterns.edit import Edit
from benday.patterns.matching import only_from
from benday.patterns.rule import Replacement, Rule, Stage

#: A sparse gradient pays once the table has this many rows for each index.
ROWS_PER_INDEX = 4


class PoolBeforeRelu(Replacement):
    """Swaps a Relu and the MaxPool after it, which commute, so that the gradient keeps only the pooled tensor."""

    roots = ("MaxPool",)

    def replacement(self, op: Op) -> Tensor | None:
        relu = only_from(op.inputs[0], "Relu")
        if not relu or op.outputs[1].uses or op.scope.phase != "forward" or op.output.size >= relu.output.size:
            return None
        return relu.inputs[0].apply("MaxPool", **op.attributes).apply("Relu")


class Winograd(Rule):
    """Chooses Winograd's method for a 3 x 3 convolution and its gradients, where that outweighs the traffic.

    They then take a quarter of the multiplications.
    """

    roots = ("Conv",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        sliding, (x, weights), target = op.attributes["sliding"], op.inputs, edit.target
        form = (sliding.kernel, sliding.strides, sliding.dilations, op.attributes["group"], x.dtype)
        if form != ((3, 3), (1, 1), (1, 1), 1, FLOAT32) or "winograd" in op.attributes or op.scope.phase != "forward":
            return
        if (
            min(weights.shape[:2]) >= target.fewest_winograd_channels
            and x.shape[0] * math.prod(tile_counts(sliding)) >= target.fewest_winograd_tiles
            and min(sliding.positions) >= target.shortest_winograd_side
        ):
            edit.replace(op, [x.apply("Conv", weights, **op.attributes, winograd=True)])


class JoinGroups(Rule):
    """Joins a convolution's groups that are too narrow to fill a vector, with zeros between the weights of each."""

    roots = ("Conv",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        (x, weights), groups = op.inputs, op.attributes["group"]
        outputs, inputs, *kernel = weights.shape[0] // groups, *weights.shape[1:]
        if inputs < 2 or outputs < 2 or op.scope.phase != "forward" or not is_float(x.dtype):
            return  # a depthwise one is already a sum along the channels
        count = max((n for n in range(2, edit.target.narrowest_group // outputs + 1) if groups % n == 0), default=0)
        if count:
            blocks = reshape(weights, (groups // count, count, outputs, 1, inputs, *kernel))
            is_own = op.graph.constant(np.eye(count, dtype=bool).reshape(count, 1, count, *[1] * (1 + len(kernel))))
            joined = reshape(where(is_own, blocks, 0), (groups * outputs, count * inputs, *kernel))
            edit.replace(op, [x.apply("Conv", joined, **{**op.attributes, "group": groups // count})])


class SparseGradient(Rule):
    """An embedding's gradient is kept as the rows that the batch touched, and the update looks each row up in those.

    A tied head's gradient, which those rows were added to, can then go from its product straight into the update.
    """

    stage = Stage.FOLDING
    roots = ("ScatterAdd",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        (base, index, updates), dense, graph = op.inputs, op.output, op.graph
        readers = list(dense.uses)
        is_sparse = op.attributes["axis"] == 0 and 0 < index.size * ROWS_PER_INDEX <= base.shape[0]
        if base.uniform_value != 0 and not (len(readers) == 1 and _is_product(base)):
            return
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
                looked_up = rows.apply("Gather", slots, axis=0, reader=reader.name)
                edit.reroute(reader, position, looked_up if base.uniform_value == 0 else base + looked_up)


def _is_product(tensor: Tensor) -> bool:
    moved = only_from(tensor, "Transpose")
    return bool(only_from(moved.inputs[0] if moved else tensor, "Einsum"))


RULES: list[Rule] = [PoolBeforeRelu(), Winograd(), JoinGroups(), SparseGradient()]
