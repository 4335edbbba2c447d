"""Layer, batch, group and RMS normalization: one computation, over different axes."""

from collections.abc import Sequence

from benday.ir.definition import DEFINITIONS, Attributes, Backward, Definition, Gradients
from benday.ir.graph import Op, Tensor
from benday.ir.target import Target
from benday.ir.types import Type, broadcast_shapes, is_float, require, widened
from benday.ops.compose import along, cast, expand, extent_of, mean, reshape, sum_to, take, total, widen

SAMPLED_SHARE = 4


def _over_groups(op: Op, x: Tensor) -> Tensor:
    """Give each channel the mean of its group. Summing channel by channel first suits any layout of the images."""
    groups = op.attributes.get("groups")
    if groups is None or groups == x.shape[1]:
        return x
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups))
    return reshape(expand(mean(grouped, [2]), grouped.shape), x.shape)


def by_channel(factors: Tensor, x: Tensor) -> Tensor:
    """Shape `factors`, one for each channel of `x` or for each of its groups, to broadcast along the second axis."""
    column = reshape(factors, (factors.size, 1))
    return along(expand(column, (factors.size, x.shape[1] // max(factors.size, 1))), 1, x.rank)


def _mean(op: Op, x: Tensor) -> Tensor:
    return _over_groups(op, mean(x, op.attributes["axes"]))


class Normalization(Definition):
    """Maps (x, scale, bias) to (y, mean, variance), with biased statistics over `axes` that keep those axes.

    Unless it is `centered`, the mean is zero. The statistics are at least float32. With `groups`, they are also over
    each of so many runs of the second axis, and are repeated along those.
    """

    magnitude = "moderate"
    overwritable = (0,)

    def __init__(self, centered: bool, is_row_wise: bool = True) -> None:
        self.centered, self.is_row_wise = centered, is_row_wise

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x = inputs[0]
        require(is_float(x.dtype), f"it does not take {x.dtype.name}")
        shapes = [tensor.shape for tensor in inputs]
        require(broadcast_shapes(*shapes) == x.shape, f"its scale and bias do not fit shape {list(x.shape)}")
        rows = tuple(1 if axis in attributes["axes"] else extent for axis, extent in enumerate(x.shape))
        return [x.type, *[Type(rows, widened(x.dtype))] * 2]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return self._parts(op, in_one_pass=False)

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor]:
        x, axes = op.inputs[0], op.attributes["axes"]
        is_spread = 0 in axes or "groups" in op.attributes
        can_sample = self.centered and is_spread and any(x.shape[axis] >= SAMPLED_SHARE for axis in axes[:1])
        return self._parts(op, can_sample and extent_of(x, axes) >= target.long_row)

    def _parts(self, op: Op, in_one_pass: bool) -> Sequence[Tensor]:
        (x, scale, bias), axes = map(widen, op.inputs), op.attributes["axes"]
        if in_one_pass:
            # Both sums take one pass. A mean of squares loses everything when the mean is large, so they are taken
            # around the mean of a sample of the rows, which is never more than a few deviations off.
            guess = _mean(op, take(x, {axes[0]: range(x.shape[axes[0]] // SAMPLED_SHARE)}))
            deviation = self._deviation(op, guess)
            correction = _mean(op, deviation)
            average, variance = guess + correction, _mean(op, deviation * deviation) - correction * correction
        else:
            average = _mean(op, x) if self.centered else expand(x.like(0), op.outputs[1].shape)
            deviation = self._deviation(op, average)
            variance = _mean(op, deviation * deviation)
        y = self._deviation(op, average) * self._inverse_spread(op, variance) * scale
        return [cast(y if bias.uniform_value == 0 else y + bias, op.output.dtype), average, variance]

    def _deviation(self, op: Op, average: Tensor) -> Tensor:
        """Return the input less `average`, if the op is centered.

        Each use computes it afresh, so that it stays in registers even where the uses are separate kernels.
        """
        return widen(op.inputs[0]) - average if self.centered else widen(op.inputs[0])

    @staticmethod
    def _inverse_spread(op: Op, variance: Tensor) -> Tensor:
        return 1 / variance.apply("Add", op.attributes["epsilon"]).apply("Sqrt")

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        x, scale, bias = op.inputs
        g, by_mean, by_variance = backward.gradients
        results: list[Tensor | None] = [None, None, None]
        if g is not None:
            operands = [g, x, scale, bias, *op.outputs[1:]]
            results = list(
                op.graph.emit_all("NormalizationGrad", operands, {**op.attributes, "centered": self.centered})
            )
        count = extent_of(x, op.attributes["axes"])
        extras = [by_mean / count] if by_mean is not None and self.centered else []
        if by_variance is not None:
            extras.append(by_variance * 2 / count * self._deviation(op, op.outputs[1]))
        for extra in extras:
            term = expand(cast(extra, x.dtype), x.shape)
            results[0] = term if results[0] is None else results[0] + term
        return results


class NormalizationGrad(Definition):
    """Maps (gradient, x, scale, bias, mean, variance) to the gradients of x, scale and bias."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [tensor.type for tensor in inputs[1:4]]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        gradient, x, scale, bias, average, variance = op.inputs
        axes, centered = op.attributes["axes"], op.attributes["centered"]

        def inverse_spread() -> Tensor:
            return 1 / variance.apply("Add", op.attributes["epsilon"]).apply("Sqrt")

        def normalized() -> Tensor:
            return (widen(x) - average if centered else widen(x)) * inverse_spread()

        terms = widen(gradient) * normalized(), widen(gradient)
        if centered and broadcast_shapes(scale.shape, bias.shape, variance.shape) == variance.shape:
            # One scale per row, as in batch normalization: the sums for the scale and bias are those that x needs too.
            terms = total(terms[0], axes), total(terms[1], axes)
            slope, shift = (_over_groups(op, term * widen(scale)) / extent_of(x, axes) for term in terms)
            by_x = (widen(gradient) * widen(scale) - shift - normalized() * slope) * inverse_spread()
        else:
            g, unit = widen(gradient) * widen(scale), normalized()
            residue = g - mean(g, axes) if centered else g
            by_x = (residue - unit * mean(g * unit, axes)) * inverse_spread()
        by_scale, by_bias = sum_to(terms[0], scale.shape), sum_to(terms[1], bias.shape)
        return [cast(tensor, out.dtype) for tensor, out in zip((by_x, by_scale, by_bias), op.outputs, strict=True)]


DEFINITIONS.update(
    LayerNormalization=Normalization(centered=True),
    BatchNormalization=Normalization(centered=True),
    GroupNormalization=Normalization(centered=True, is_row_wise=False),
    RMSNormalization=Normalization(centered=False),
    NormalizationGrad=NormalizationGrad(),
)
