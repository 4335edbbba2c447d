"""Rewrites RoPE as exports from transformers have it, so that it is one pass over memory in each direction."""

import numpy as np

from benday.ir.graph import Op, Tensor
from benday.ir.types import is_float
from benday.ops.compose import as_ranges, flip, reshape
from benday.patterns.matching import both_ways, made_by, only_from
from benday.patterns.rule import Replacement, Rule


class RotateHalf(Replacement):
    """`cat([-second, first]) * sin`, for the halves of one tensor, becomes a view of that times sines with a sign."""

    roots = ("Mul",)

    def replacement(self, op: Op) -> Tensor | None:
        for rotated, sines in both_ways(op):
            x = _before_rotation(rotated)
            if x and x.shape == op.output.shape and sines.shape[-1:] == x.shape[-1:] and is_float(x.dtype):
                halves, sine_halves = (reshape(t, (*t.shape[:-1], 2, t.shape[-1] // 2)) for t in (x, sines))
                signed = sine_halves * op.graph.constant(np.array([[-1], [1]]), x.dtype)
                return reshape(flip(halves, [x.rank - 1]) * signed, x.shape)
        return None


def _before_rotation(rotated: Tensor) -> Tensor | None:
    """If the tensor is transformers' `rotate_half(x)`, return x."""
    joining = only_from(rotated, "Concat")
    if not joining or len(joining.inputs) != 2 or joining.attributes["axis"] != rotated.rank - 1:
        return None
    negation, first = only_from(joining.inputs[0], "Neg"), made_by(joining.inputs[1], "Slice")
    second = negation and made_by(negation.inputs[0], "Slice")
    if not (first and second) or first.inputs[0] is not second.inputs[0]:
        return None
    x, half = first.inputs[0], rotated.shape[-1] // 2
    halves = [as_ranges(x.shape, {x.rank - 1: range(start, start + half)}) for start in (0, half)]
    return (
        x if x.shape == rotated.shape and [first.attributes["ranges"], second.attributes["ranges"]] == halves else None
    )


RULES: list[Rule] = [RotateHalf()]
