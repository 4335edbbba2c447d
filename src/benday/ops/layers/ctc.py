"""The sum over all alignments in connectionist temporal classification (CTC)."""

from collections.abc import Sequence

from benday.ir.definition import Attributes, Definition, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import Type
from benday.ops.compose import full, pad, take, where
from benday.ops.control_flow.loops import scan

#: Stands for the logarithm of zero. It is finite, so that no gradient is NaN.
IMPOSSIBLE = -1e30


def _from_earlier_state(scores: Tensor, distance: int) -> Tensor:
    return take(pad(scores, {1: (distance, 0)}, IMPOSSIBLE), {1: range(scores.shape[1])})


def _next_frame(carried: list[Tensor], frame: list[Tensor], fixed: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A path stays in its state, moves to the next, or skips a blank."""
    (stays,), (emissions, is_frame), (can_skip,) = carried, frame, fixed
    moves, skips = _from_earlier_state(stays, 1), where(can_skip, _from_earlier_state(stays, 2), IMPOSSIBLE)
    largest = stays.apply("Max", moves).apply("Max", skips).apply("Detach")
    total = (stays - largest).apply("Exp") + (moves - largest).apply("Exp") + (skips - largest).apply("Exp")
    following = (largest + total.apply("Log") + emissions).apply("Max", IMPOSSIBLE)
    return [where(is_frame, following, stays)], []


@register
class CtcPaths(Definition):
    """Maps (emissions, is_frame, can_skip) to the log-probability of all paths that end in each state.

    The states are a row's labels with a blank before, between and after them. `emissions`, [frames, batch, states],
    has each state's log-probability. `is_frame`, [frames, batch, 1], is false for padding. `can_skip`,
    [batch, states], says which states can be reached from two before.
    """

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(inputs[0].shape[1:], inputs[0].dtype)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        emissions, is_frame, can_skip = op.inputs
        frames, batch, states = emissions.shape
        start = pad(full(op.graph, (batch, 1), 0, emissions.dtype), {1: (0, states - 1)}, IMPOSSIBLE)
        return scan(frames, [start], [emissions, is_frame], [can_skip], _next_frame)[0]
