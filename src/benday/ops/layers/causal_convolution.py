"""The short causal convolution of hybrid language models, which mixes each channel over the last few tokens."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from benday.ir.definition import Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ops.compose import concat, pad, take, total, unsqueeze, where


def _shifted(x: Tensor, distances: Sequence[int]) -> list[Tensor]:
    """Return, for each distance, `x` moved that many tokens later. They are views of one copy that has zeros around."""
    before, after = max(*distances, 0), -min(*distances, 0)
    padded = pad(x, {1: (before, after)})
    return [take(padded, {1: range(before - distance, before - distance + x.shape[1])}) for distance in distances]


def _within_sequence(x: Tensor, positions: Tensor | None, distance: int) -> Tensor:
    """Return `x` with zeros at the tokens that are less than `distance` from the start of their sequence."""
    if positions is None or not distance:
        return x
    return where(unsqueeze(positions.apply("GreaterOrEqual", distance), 2), x, 0)


@register
class CausalConv(Definition):
    """Maps (x, taps) or (x, taps, positions) to the sum over n of `taps[n]` times x as it was n tokens earlier.

    `x` is [batch, length, channels], and `taps` is [width, channels]. `positions`, [batch, length], has each token's
    place in its own sequence, and nothing is read from before the start of that.
    """

    magnitude = "following"
    pads_operands = True
    is_always_recomputed = True

    @staticmethod
    def _earlier_tokens(op: Op) -> list[Tensor]:
        x, taps, positions = [*op.inputs, None][:3]
        assert x and taps
        return [_within_sequence(x, positions, n) for n, x in enumerate(_shifted(x, range(taps.shape[0])))]

    @staticmethod
    def _weighted_sum(terms: Sequence[Tensor], taps: Tensor) -> Tensor:
        return reduce(add, (term * take(taps, {0: range(n, n + 1)}) for n, term in enumerate(terms)))

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [self._weighted_sum(self._earlier_tokens(op), op.inputs[1])]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        by_x = backward.gradient.apply("CausalConvGrad", *op.inputs[1:])
        if not backward.wanted[1]:
            return [by_x]
        by_taps = [unsqueeze(total(x * backward.gradient, [0, 1], False), 0) for x in self._earlier_tokens(op)]
        return [by_x, concat(by_taps, 0)]


@register
class CausalConvGrad(CausalConv):
    """The gradient of `CausalConv` by its first operand, given that of its result in the place of that operand."""

    is_always_recomputed = False

    def decompose(self, op: Op) -> Sequence[Tensor]:
        gradient, taps, *positions = op.inputs
        distances = [-n for n in range(taps.shape[0])]
        later = _shifted(gradient, distances)
        if positions:
            later = list(map(_within_sequence, later, _shifted(positions[0], distances), range(len(later))))
        return [self._weighted_sum(later, taps)]

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:  # type: ignore[override]
        return None
