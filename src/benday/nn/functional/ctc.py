"""The loss of connectionist temporal classification (CTC)."""

import math

from benday.ir.types import is_float, require
from benday.nn.functional.losses import class_labels, reduced, widen
from benday.nn.functional.tensors import arange, full_like, pad, stack
from benday.nn.operations.losses import CtcPaths
from benday.nn.tensor import Operand, Tensor, apply, as_tensor, where
from benday.nn.value import checking
from benday.ops.layers.ctc import IMPOSSIBLE


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Operand,
    target_lengths: Operand,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`log_probs` is [frames, batch, classes], and `targets` is [batch, length], padded with any numbers.

    A row with too few frames for its targets has an infinite loss, or with `zero_infinity` none. Its gradient is zero.
    """
    with checking("ctc_loss", log_probs, targets):
        require(log_probs.ndim == 3 and is_float(log_probs.dtype), "it needs floats of [frames, batch, classes]")
        require(targets.ndim == 2, "its targets must be padded rows, [batch, length]")
        frames, batch, classes, length = map(int, (*log_probs.shape, targets.shape[1]))
        require(0 <= blank < classes, f"blank is {blank}, and there are {classes} classes")
    frame_counts, label_counts = (
        class_labels(as_tensor(given), most + 1, None, f"The {name} of ctc_loss").checked.reshape(batch, 1)
        for name, given, most in (("input_lengths", input_lengths, frames), ("target_lengths", target_lengths, length))
    )
    labels = where(arange(length) < label_counts, targets, blank)
    labels = class_labels(labels, classes, None, "The targets of ctc_loss").checked
    states = pad(stack([full_like(labels, blank), labels], 2).reshape(batch, 2 * length), (0, 1), value=blank)
    can_skip = states != pad(states, (2, 0), value=blank)[:, :-2]
    emissions = widen(log_probs).gather(2, states.expand(frames, -1, -1)).maximum(IMPOSSIBLE)
    paths = apply(CtcPaths(), emissions, arange(frames).reshape(frames, 1, 1) < frame_counts, can_skip)

    steps_from_end = 2 * label_counts - arange(2 * length + 1)  # a path ends in the last label or the blank after it
    likelihoods = where((steps_from_end == 0) | (steps_from_end == 1), paths, IMPOSSIBLE).logsumexp(1)
    losses = where(likelihoods > IMPOSSIBLE / 2, -likelihoods, 0 if zero_infinity else math.inf)
    return reduced(losses / label_counts.flatten().maximum(1) if reduction == "mean" else losses, reduction)
