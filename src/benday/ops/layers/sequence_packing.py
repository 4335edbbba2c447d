"""Sequence packing: moving tokens from padded rows into one row with no padding between them, and back."""

from collections.abc import Sequence

from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import Type
from benday.ops.compose import reshape, where


@register
class MoveTokens(Definition):
    """Moves tokens, given (x, sources, destinations).

    The first two axes of `x` and of the result are the row and the position.

    For each token of the result, `sources` has the flat number of its token in `x`, or -1 where the result is zero.
    `destinations` is the same map the other way round, so the gradient is such a move too, and needs no scatter.
    """

    magnitude = "following"

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, sources, _ = inputs
        return [Type((*sources.shape, *x.shape[2:]), x.dtype)]

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        _, sources, destinations = op.inputs
        return [move_tokens(backward.gradient, destinations, sources)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x, sources, _ = op.inputs
        tokens = reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
        moved = tokens.apply("Gather", sources.apply("Max", 0), axis=0)
        is_token = reshape(sources.apply("GreaterOrEqual", 0), (*sources.shape, *[1] * (x.rank - 2)))
        return [where(is_token, moved, 0)]


@register
class CopyTokens(MoveTokens):
    """Like `MoveTokens`, but several tokens of the result may have one source, whose gradient is the sum of theirs.

    `destinations` has one of them for each token of `x`.
    """

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        return None


def move_tokens(x: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
    return x.apply("MoveTokens", sources, destinations)
