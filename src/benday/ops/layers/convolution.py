"""Convolution and its two gradients, each a product over a view of windows, so there is no im2col buffer.

Operands and results are laid out with channels last, and elementwise ops follow their operands, so that layout
persists from layer to layer. The ops have the attributes `sliding` and `group`, and `winograd` if a pattern has
chosen that method.
"""

import math
from collections.abc import Sequence

from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import BFLOAT16, Type, require
from benday.ops.base import common_dtype
from benday.ops.compose import einsum, move_axis, reshape, transpose
from benday.ops.layers import winograd
from benday.ops.layers.windows import Arrangement, Phase, Sliding, channels_last

BATCH, GROUP, INPUTS, OUTPUTS = range(4)


def _labels(sliding: Sliding) -> tuple[range, range]:
    """Return the einsum labels of the window positions and of the taps."""
    return range(4, 4 + sliding.rank), range(4 + sliding.rank, 4 + 2 * sliding.rank)


def _grouped(x: Tensor, axis: int, group: int) -> Tensor:
    return reshape(x, (*x.shape[:axis], group, x.shape[axis] // group, *x.shape[axis + 1 :]))


def _channels_first(y: Tensor) -> Tensor:
    """View [batch, *space, group, channel] as [batch, channels, *space]."""
    return move_axis(reshape(y, (*y.shape[:-2], y.shape[-2] * y.shape[-1])), -1, 1)


def _arrangement(sliding: Sliding) -> Arrangement:
    """Return the function that lays out an operand: channels last, unless there is no window.

    Without one the product is of plain matrices, which may lie either way.
    """
    return (lambda x: x) if sliding.is_identity else channels_last


def _is_bfloat16(op: Op) -> bool:
    return any(tensor.stored_as == BFLOAT16 for tensor in (*op.inputs, op.output))


def weight_order(rank: int) -> list[int]:
    """Return the order in memory in which the core reads a convolution's weights fastest: taps, inputs, outputs."""
    return [*range(2, rank), 1, 0]


@register
class Conv(Definition):
    """A convolution of the operands (x, weights), with no bias."""

    pads_operands = True
    magnitude = "moderate"

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        (x, weights), group = inputs, attributes["group"]
        require(
            group > 0 and x.shape[1] == weights.shape[1] * group and weights.shape[0] % group == 0,
            f"its input has {x.shape[1]} channels, but weights {list(weights.shape)} in {group} group(s) "
            f"take {weights.shape[1] * group}",
        )
        return [Type((x.shape[0], weights.shape[0], *attributes["sliding"].positions), common_dtype(inputs))]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        (x, weights), g = op.inputs, backward.gradient
        return [g.apply("ConvTranspose", weights, **op.attributes), x.apply("ConvWeightsGrad", g, **op.attributes)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        (x, weights), sliding, group = op.inputs, op.attributes["sliding"], op.attributes["group"]
        if "winograd" in op.attributes:
            return [winograd.convolve(x, weights, sliding, _is_bfloat16(op))]
        positions, taps = _labels(sliding)
        equation = (
            (BATCH, GROUP, INPUTS, *positions, *taps),
            (GROUP, OUTPUTS, INPUTS, *taps),
            (BATCH, *positions, GROUP, OUTPUTS),
        )
        return [
            _channels_first(
                einsum(
                    equation,
                    _grouped(sliding.windows(x, arranged=_arrangement(sliding)), 1, group),
                    _grouped(weights, 0, group),
                )
            )
        ]

    def multiplies(self, op: Op) -> float:
        return op.output.size * math.prod(op.inputs[1].shape[1:])


@register
class ConvTranspose(Definition):
    """A transposed convolution of (y, weights): the input's gradient for the `Conv` that has these attributes."""

    pads_operands = True
    magnitude = "moderate"

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        (y, weights), group = inputs, attributes["group"]
        require(
            group > 0 and y.shape[1] == weights.shape[0] and y.shape[1] % group == 0,
            f"its input has {y.shape[1]} channels, which do not fit weights {list(weights.shape)} in {group} group(s)",
        )
        return [Type((y.shape[0], weights.shape[1] * group, *attributes["sliding"].space), common_dtype(inputs))]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        (y, weights), g = op.inputs, backward.gradient
        return [g.apply("Conv", weights, **op.attributes), g.apply("ConvWeightsGrad", y, **op.attributes)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        (y, weights), sliding, group = op.inputs, op.attributes["sliding"], op.attributes["group"]
        if "winograd" in op.attributes:
            return [winograd.convolve_transposed(y, weights, sliding, _is_bfloat16(op))]
        places, taps = _labels(sliding)
        equation = (
            (BATCH, GROUP, OUTPUTS, *places, *taps),
            (GROUP, OUTPUTS, INPUTS, *taps),
            (BATCH, *places, GROUP, INPUTS),
        )

        def combine(phase: Phase) -> Tensor:
            operands = (
                _grouped(phase.windows(y, _arrangement(sliding)), 1, group),
                _grouped(phase.select(weights), 0, group),
            )
            return _channels_first(einsum(equation, *operands))

        return [sliding.spread(op.output, combine)]

    def multiplies(self, op: Op) -> float:
        return op.inputs[0].size * math.prod(op.inputs[1].shape[1:])


@register
class ConvWeightsGrad(Definition):
    """The gradient of a `Conv`'s weights, from the operands (x, gradient of the output)."""

    pads_operands = True

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, g = inputs
        return [Type((g.shape[1], x.shape[1] // attributes["group"], *attributes["sliding"].kernel), x.dtype)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        (x, g), sliding, group = op.inputs, op.attributes["sliding"], op.attributes["group"]
        if "winograd" in op.attributes:
            return [winograd.weights_gradient(x, g, sliding, _is_bfloat16(op))]
        positions, taps = _labels(sliding)
        equation = (
            (BATCH, GROUP, INPUTS, *positions, *taps),
            (BATCH, GROUP, OUTPUTS, *positions),
            (*taps, INPUTS, GROUP, OUTPUTS),
        )
        product = einsum(
            equation, _grouped(sliding.windows(x, arranged=_arrangement(sliding)), 1, group), _grouped(g, 1, group)
        )
        order = weight_order(op.output.rank)
        stored = reshape(product, [op.output.shape[axis] for axis in order])
        return [transpose(stored, map(order.index, range(len(order))))]
