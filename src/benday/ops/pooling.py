"""Pooling, as reductions over a view of windows. The ops have the attribute `sliding`."""

import math
from collections.abc import Sequence

from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import INT32, Type, lowest
from benday.ops.compose import cast, iota, reduce, reshape, total, where, widen
from benday.ops.windows import Phase, Sliding


def _pooled(x: Tensor, sliding: Sliding) -> Type:
    return Type((*x.shape[: -sliding.rank], *sliding.positions), x.dtype)


def _unpooled(y: Tensor, sliding: Sliding) -> Type:
    return Type((*y.shape[: -sliding.rank], *sliding.space), y.dtype)


@register
class MaxPool(Definition):
    """The second output is the flat number of the first tap that holds the maximum."""

    pads_operands = True
    magnitude = "following"

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        result = _pooled(inputs[0], attributes["sliding"])
        return [result, Type(result.shape, INT32)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [backward.gradient.apply("MaxPoolGrad", op.outputs[1], **op.attributes)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x, sliding = op.inputs[0], op.attributes["sliding"]
        windows, taps = sliding.windows(x, lowest(x.dtype)), range(-sliding.rank, 0)
        largest = reduce("ReduceMax", windows, taps)
        numbers = iota(op.graph, sliding.kernel, dtype=INT32)
        candidates = where(windows.apply("Equal", largest), numbers, math.prod(sliding.kernel) - 1)
        return [reshape(largest, op.output.shape), reduce("ReduceMin", candidates, taps, keepdims=False)]

    def returns_operand(self, op: Op, position: int) -> bool:
        return bool(op.attributes["sliding"].is_identity)


@register
class MaxPoolGrad(Definition):
    """(gradient, chosen taps)."""

    pads_operands = True

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [_unpooled(inputs[0], attributes["sliding"])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        (g, chosen), sliding = op.inputs, op.attributes["sliding"]
        numbers = iota(op.graph, sliding.kernel, dtype=INT32)

        def combine(phase: Phase) -> Tensor:
            received = where(phase.windows(chosen).apply("Equal", phase.select(numbers)), phase.windows(g), 0)
            return total(received, range(-sliding.rank, 0), keepdims=False)

        return [sliding.spread(op.output, combine)]


@register
class SumPool(Definition):
    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [_pooled(inputs[0], attributes["sliding"])]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [backward.gradient.apply("SumPoolGrad", **op.attributes)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x, sliding = op.inputs[0], op.attributes["sliding"]
        return [cast(total(widen(sliding.windows(x)), range(-sliding.rank, 0), keepdims=False), x.dtype)]

    def returns_operand(self, op: Op, position: int) -> bool:
        return bool(op.attributes["sliding"].is_identity)


@register
class SumPoolGrad(Definition):
    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [_unpooled(inputs[0], attributes["sliding"])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        g, sliding = op.inputs[0], op.attributes["sliding"]
        taps = range(-sliding.rank, 0)
        return [sliding.spread(op.output, lambda phase: total(phase.windows(g), taps, keepdims=False))]
