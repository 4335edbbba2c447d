"""Loss scaling: the scale's state, and what a step does to it."""

from collections.abc import Callable

from benday.base.options import option
from benday.ir.graph import Tensor
from benday.ir.types import INT64
from benday.ops.compose import cast, where
from benday.training.step_spec import OVERFLOWS, SCALE, SKIPPED, STREAK, StateKey

INITIAL_SCALE = 2.0**16
SMALLEST_SCALE = 1.0
LARGEST_SCALE = 2.0**24
STEPS_BEFORE_GROWTH = 2000
#: More than the halvings from the largest scale to the smallest.
MOST_OVERFLOWS_IN_A_ROW = 40


def after_step(
    is_finite: Tensor, is_dynamic: bool, state: Callable[[StateKey], Tensor]
) -> tuple[dict[StateKey, Tensor], Tensor]:
    """Return the next state of loss scaling, and the check that ends an endless run of overflows."""
    overflows = where(is_finite, 0, state(OVERFLOWS) + 1)
    following = {OVERFLOWS: overflows, SKIPPED: state(SKIPPED) + cast(is_finite.apply("Not"), INT64)}
    scale = state(SCALE)
    if is_dynamic:
        streak = where(is_finite, state(STREAK) + 1, 0)
        grows = streak.apply("GreaterOrEqual", STEPS_BEFORE_GROWTH)
        grown = where(grows, (scale * 2).apply("Min", LARGEST_SCALE), scale)
        following |= {
            STREAK: where(grows, 0, streak),
            SCALE: where(is_finite, grown, (scale / 2).apply("Max", SMALLEST_SCALE)),
        }
    remedy = "Look for NaN or infinite values in the data, or " + (
        f"try {option('precision', 'bfloat16')}."
        if is_dynamic
        else f"lower {option('loss_scale')}, or make it 'dynamic'."
    )
    problem = f"The loss or its gradients overflowed in {MOST_OVERFLOWS_IN_A_ROW} steps in a row. {remedy}"
    endless = overflows.apply("GreaterOrEqual", MOST_OVERFLOWS_IN_A_ROW)
    return following, where(endless, float("inf"), scale).apply("CheckFinite", message=problem)
