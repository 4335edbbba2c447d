"""Activations that stay whole through autodiff, so that their gradients keep one tensor alive and not several."""

import math
from collections.abc import Sequence

from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import Type, is_float, require
from benday.ops.compose import cast, reduce, total, where, widen

TANH_SCALE = math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715


class Activation(Definition):
    """The base of activations, whose decomposition runs `compute` in at least float32."""

    overwritable = (0,)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        require(is_float(inputs[0].dtype), f"it does not take {inputs[0].dtype.name}")
        return [inputs[0].type]

    def compute(self, op: Op, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [cast(self.compute(op, *map(widen, op.inputs)), op.output.dtype)]


def log_sum_exp(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return log-sum-exp in two terms, the row's maximum and the rest, because their sum would round away the rest.

    The maximum's own power of 1 is kept out of the sum too, so that a confident row's small loss is not zero.
    """
    largest = reduce("ReduceMax", x, [axis])
    below = x - largest
    is_top = below.apply("Equal", 0)
    others = total(where(is_top, 0, below.apply("Exp")), [axis]) + (total(cast(is_top, x.dtype), [axis]) - 1)
    return largest, others.apply("Log1p")


@register
class Softmax(Activation):
    """The softmax along `axis`."""

    magnitude = "moderate"
    is_row_wise = True

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [backward.gradient.apply("SoftmaxGrad", op.output, **op.attributes)]

    def compute(self, op: Op, *inputs: Tensor) -> Tensor:
        (x,), axes = inputs, [op.attributes["axis"]]
        powers = (x - reduce("ReduceMax", x, axes)).apply("Exp")
        return powers * (1 / total(powers, axes))


@register
class SoftmaxGrad(Activation):
    """The gradient of `Softmax`, from the operands (gradient, output).

    A fully masked row is NaN, and the model then discards it, so such a row must pass on zeros.
    """

    def compute(self, op: Op, *inputs: Tensor) -> Tensor:
        (g, y), axes = inputs, [op.attributes["axis"]]
        unused = total(g.apply("Abs"), axes).apply("Equal", 0)
        return where(unused, 0, y * (g - total(g * y, axes)))


@register
class LogSoftmax(Activation):
    """The logarithm of the softmax along `axis`."""

    is_row_wise = True

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        g = widen(backward.gradient)
        return [cast(g - widen(op.output).apply("Exp") * total(g, [op.attributes["axis"]]), op.output.dtype)]

    def compute(self, op: Op, *inputs: Tensor) -> Tensor:
        largest, rest = log_sum_exp(inputs[0], op.attributes["axis"])
        return inputs[0] - largest - rest


def _gelu_tanh(x: Tensor) -> Tensor:
    return (x * (TANH_SCALE + TANH_SCALE * TANH_CUBIC * (x * x))).apply("Tanh")


@register
class Gelu(Activation):
    """The GELU activation. `approximate` is "none" or "tanh", as in ONNX."""

    magnitude = "following"
    is_row_wise = True

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [backward.gradient.apply("GeluGrad", op.inputs[0], **op.attributes)]

    def compute(self, op: Op, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return x * (0.5 + 0.5 * _gelu_tanh(x) if op.attributes["approximate"] == "tanh" else x.apply("NormalCdf"))


@register
class GeluGrad(Activation):
    """The gradient of `Gelu`, from the operands (gradient, input)."""

    def compute(self, op: Op, *inputs: Tensor) -> Tensor:
        g, x = inputs
        if op.attributes["approximate"] != "tanh":
            return g * (x.apply("NormalCdf") + x * x.apply("NormalPdf"))
        gate = _gelu_tanh(x)
        slope = (1 - gate * gate) * (0.5 * TANH_SCALE + 1.5 * TANH_SCALE * TANH_CUBIC * (x * x))
        return g * (0.5 + 0.5 * gate + x * slope)


@register
class Silu(Activation):
    """The SiLU activation, x * sigmoid(x)."""

    magnitude = "following"
    is_row_wise = True

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        x = widen(op.inputs[0])
        gate = x.apply("Sigmoid")
        return [cast(widen(backward.gradient) * (gate * (1 + x * (1 - gate))), op.output.dtype)]

    def compute(self, op: Op, *inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[0].apply("Sigmoid")
