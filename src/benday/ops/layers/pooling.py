"""Pooling, as reductions over a view of windows. The ops have the attribute `sliding`."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import INT32, Shape, Type, lowest, widened
from benday.ops.compose import along, cast, iota, reduce, reshape, total, where, widen
from benday.ops.layers.windows import Phase, Sliding


def _pooled(x: Tensor, sliding: Sliding) -> Type:
    return Type((*x.shape[: -sliding.rank], *sliding.positions), x.dtype)


def _unpooled(y: Tensor, sliding: Sliding) -> Type:
    return Type((*y.shape[: -sliding.rank], *sliding.space), y.dtype)


@register
class MaxPool(Definition):
    """Max pooling. The second output is the flat number of the first tap that holds the maximum."""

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
    """The gradient of `MaxPool`, from the operands (gradient, chosen taps)."""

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
    """The sum of each window, which average pooling is built on."""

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
    """The gradient of `SumPool`: each element sums the gradients of the windows that hold it."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [_unpooled(inputs[0], attributes["sliding"])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        g, sliding = op.inputs[0], op.attributes["sliding"]
        taps = range(-sliding.rank, 0)
        return [sliding.spread(op.output, lambda phase: total(phase.windows(g), taps, keepdims=False))]


def average_pool(x: Tensor, sliding: Sliding, afters: Shape, counts_padding: bool) -> Tensor:
    """Return the mean of each window. `afters` is the padding after each axis."""
    counts = []
    for axis, (extent, before, after) in enumerate(zip(sliding.space, sliding.before, afters, strict=True)):
        starts = np.arange(sliding.positions[axis]) * sliding.strides[axis] - before
        taps = starts[:, None] + np.arange(sliding.kernel[axis]) * sliding.dilations[axis]
        low, high = (-before, extent + after) if counts_padding else (0, extent)
        count = ((taps >= low) & (taps < high)).sum(axis=1)
        count = count[:1] if np.all(count == count[0]) else count
        counts.append(along(x.graph.constant(count, widened(x.dtype)), axis, sliding.rank))
    return cast(window_sums(widen(x), sliding) / functools.reduce(Tensor.__mul__, counts), x.dtype)


def window_sums(x: Tensor, sliding: Sliding) -> Tensor:
    """Sum each window.

    Windows that tile the input are a reshape, whose gradient is one kernel however large they are.
    """
    tiled = tuple(map(math.prod, zip(sliding.positions, sliding.kernel, strict=True)))
    if (sliding.strides, sliding.space) != (sliding.kernel, tiled) or max(sliding.dilations) > 1 or any(sliding.before):
        return x.apply("SumPool", sliding=sliding)
    pairs = zip(sliding.positions, sliding.kernel, strict=True)
    tiles = reshape(x, (*x.shape[:2], *(extent for pair in pairs for extent in pair)))
    return total(tiles, range(3, tiles.rank, 2), keepdims=False)
