"""Simplification rules, which compute the same result with fewer or cheaper ops."""

from itertools import pairwise

from benday.ir.access import Access, Value
from benday.ir.graph import Op, Tensor
from benday.ir.traversal import find_producers
from benday.ir.types import FLOAT32, is_float
from benday.ops.arrays.contraction import PRODUCTS, as_einsum
from benday.ops.base import View
from benday.ops.compose import concat, einsum, expand, flip, full, reshape, transpose
from benday.patterns.edit import Edit
from benday.patterns.matching import both_ways, made_by, only_from, only_reader
from benday.patterns.rule import Replacement, Rule, Stage

LONGEST_VIEW_CHAIN = 8
MOST_RIVALS = 64


class RemoveNoOps(Replacement):
    """Removes an op that returns its operand.

    One that the user has set priorities on stays, so that they mean something.
    """

    level = "minimal"
    stage = Stage.CLEANING

    def replacement(self, op: Op) -> Tensor | None:
        if op.priorities or (len(op.outputs) > 1 and any(output.uses for output in op.outputs[1:])):
            return None
        y = op.output
        for position, x in enumerate(op.inputs):
            if x.shape == y.shape and x.dtype == y.dtype and op.definition.returns_operand(op, position):
                return x
        return None


class MergeViews(Replacement):
    """Merges a chain of views that amounts to one reshape or one transpose, such as two transposes or two flips."""

    level = "minimal"
    stage = Stage.CLEANING
    roots = ("Reshape", "Transpose", "Slice")

    def replacement(self, op: Op) -> Tensor | None:
        chain, found = [op], None
        while op.output.size and not op.priorities and len(chain) < LONGEST_VIEW_CHAIN:
            earlier = made_by(chain[0].inputs[0], *self.roots, "Identity")
            if earlier is None or earlier.inputs[0].size != op.output.size:
                break
            chain.insert(0, earlier)
            found = self._as_one(chain) or found
        if found is None:
            return None
        source, permutation = found
        return reshape(source, op.output.shape) if permutation is None else transpose(source, permutation)

    @staticmethod
    def _as_one(chain: list[Op]) -> tuple[Tensor, list[int] | None] | None:
        """Return the chain's source and its permutation (None for a reshape), or None if it is not one such view."""
        source = chain[0].inputs[0]
        start = Access.dense(Value("", source.dtype), source.shape)
        access: Access | None = start
        for op in chain:
            assert isinstance(op.definition, View)
            access = access and op.definition.view(op, access)
        if access is None or not access.is_packed:
            return None
        if access.order == list(range(len(access.shape))):
            return source, None
        axes, permutation = list(range(source.rank)), []
        for extent, stride in zip(access.shape, access.strides, strict=True):
            twins = (a for a in axes if source.shape[a] == extent and (extent == 1 or start.strides[a] == stride))
            if (axis := next(twins, None)) is None:
                return None
            axes.remove(axis)
            permutation.append(axis)
        return None if axes else (source, permutation)


class CommonSubexpressions(Rule):
    """Merges two ops that compute the same.

    Weights are inputs of the graph, so equal ones are never taken for each other.
    """

    level = "minimal"
    stage = Stage.CLEANING

    def rewrite(self, op: Op, edit: Edit) -> None:
        shared = None  # the variable operand with the fewest readers
        for operand in op.inputs:
            if operand.value is None and (shared is None or len(operand.uses) < len(shared.uses)):
                shared = operand
        if shared is None or len(shared.uses) < 2 or op.regions or not op.definition.can_merge:
            return
        for (other, _), _ in zip(shared.uses, range(MOST_RIVALS), strict=False):
            if other is not op and other.type == op.type and self._are_equal(op, other):
                first, second = sorted((op, other), key=lambda twin: (twin.scope.position, twin.number))
                edit.replace(second, first.outputs)
                return

    @staticmethod
    def _are_equal(op: Op, other: Op) -> bool:
        """Return whether the two ops can be merged.

        Ops of different phases cannot: reusing a forward value would keep it alive until the backward pass.
        """
        if (op.type, op.scope.phase, op.scope.context) != (other.type, other.scope.phase, other.scope.context):
            return False
        if len(op.inputs) != len(other.inputs) or not all(map(_are_same, op.inputs, other.inputs)):
            return False
        return op.attributes == other.attributes and op.priorities == other.priorities


def _are_same(first: Tensor, second: Tensor) -> bool:
    if first.value is None or second.value is None or first.type != second.type or first.size > 1024:
        return first is second
    return first.value.tobytes() == second.value.tobytes()


class SumToAdd(Replacement):
    """Turns a Sum of two operands into an Add, which has in-place variants where a Sum has none.

    A Sum that is accumulated is left to the rules for that.
    """

    roots = ("Sum",)

    def replacement(self, op: Op) -> Tensor | None:
        return op.inputs[0] + op.inputs[1] if len(op.inputs) == 2 and not only_reader(op.output, "Accumulate") else None


class NegativeOneScale(Replacement):
    """Turns a multiplication by -1 into a Neg."""

    roots = ("Mul",)

    def replacement(self, op: Op) -> Tensor | None:
        return next((-a for a, b in both_ways(op) if b.uniform_value == -1 and a.type == op.output.type), None)


class ExpandCast(Replacement):
    """Moves a Cast ahead of an Expand, so that the larger tensor stays a view."""

    roots = ("Cast",)

    def replacement(self, op: Op) -> Tensor | None:
        source = only_from(op.inputs[0], "Expand")
        if source is None or op.priorities:
            return None
        return expand(source.inputs[0].apply("Cast", **op.attributes), op.output.shape)


class RemoveUnnecessaryLossGradCast(Replacement):
    """Makes the loss's gradient read the float32 loss scale itself, which may then exceed float16's range."""

    roots = ("LossGrad",)

    def replacement(self, op: Op) -> Tensor | None:
        downcast = made_by(op.inputs[1], "Cast")
        if downcast is None or downcast.inputs[0].dtype != FLOAT32 or downcast.output.dtype.itemsize != 2:
            return None
        return op.inputs[0].apply("LossGrad", downcast.inputs[0])


class PadSum(Replacement):
    """Turns a sum of zero-padded parts that do not meet into a Concat. The gradients of a Split come to that."""

    roots = ("Sum", "Add")

    def replacement(self, op: Op) -> Tensor | None:
        shape, pads = op.output.shape, [only_from(operand, "Pad") for operand in op.inputs]
        if not all(pad and pad.attributes["value"] == 0 and pad.output.shape == shape for pad in pads):
            return None
        parts = [(pad.attributes["ranges"], pad.inputs[0]) for pad in pads if pad and pad.inputs[0].size]
        axes = {axis for ranges, _ in parts for axis, span in enumerate(ranges) if span != range(shape[axis])}
        if len(axes) != 1:
            return None
        (axis,) = axes
        spans = sorted(((ranges[axis], x) for ranges, x in parts), key=lambda part: part[0][0])
        if any(span != range(span[0], span[0] + len(span)) for span, _ in spans):
            return None
        if any(first[-1] >= second[0] for (first, _), (second, _) in pairwise(spans)):
            return None

        def zeros(length: int) -> Tensor:
            return full(op.graph, (*shape[:axis], length, *shape[axis + 1 :]), 0, op.output.dtype)

        pieces, end = [], 0
        for span, x in spans:
            pieces += [zeros(span[0] - end), x]
            end = span[-1] + 1
        return concat([tensor for tensor in (*pieces, zeros(shape[axis] - end)) if tensor.size], axis)


class FoldTransposes(Replacement):
    """Folds a Transpose into the product that reads it, so the operand's gradient is made in its own orientation."""

    stage = Stage.FOLDING
    roots = PRODUCTS

    def replacement(self, op: Op) -> Tensor | None:
        if not is_float(op.output.dtype) or not any(find_producers(operand, ["Transpose"]) for operand in op.inputs):
            return None
        labels, left, right = as_einsum(op)
        equation, operands, changed = list(labels), [left, right], False
        for side in (0, 1):
            if source := made_by(operands[side], "Transpose"):
                permutation = source.attributes["perm"]
                equation[side] = tuple(equation[side][permutation.index(axis)] for axis in range(len(permutation)))
                operands[side], changed = source.inputs[0], True
        return einsum((equation[0], equation[1], equation[2]), operands[0], operands[1]) if changed else None


class FlipFactors(Replacement):
    """`flip(a * b)` becomes `flip(a) * flip(b)`, which its reader can fuse. RoPE's gradient is then one pass."""

    roots = ("Slice",)

    def replacement(self, op: Op) -> Tensor | None:
        product = only_from(op.inputs[0], "Mul")
        if not product or op.output.shape != product.output.shape or product.scope.phase != op.scope.phase:
            return None
        axes = [axis - op.output.rank for axis, span in enumerate(op.attributes["ranges"]) if span.step < 0]
        if not axes:
            return None
        first, second = (flip(x, [x.rank + axis for axis in axes if x.rank + axis >= 0]) for x in product.inputs)
        return first * second


RULES: list[Rule] = [
    RemoveNoOps(),
    MergeViews(),
    CommonSubexpressions(),
    SumToAdd(),
    NegativeOneScale(),
    ExpandCast(),
    RemoveUnnecessaryLossGradCast(),
    FoldTransposes(),
    FlipFactors(),
]
