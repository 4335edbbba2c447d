"""A picture of a run's loss."""

import math
from collections.abc import Sequence

import numpy as np

from benday.report.page import template

WIDTH, HEIGHT = 640, 320
MOST_POINTS, SMOOTH_POINTS, TICKS = 600, 40, 4


def draw_curve(losses: Sequence[float], last_step: int, validation: Sequence[tuple[int, float]]) -> str:
    """Return the loss curve as SVG.

    `losses` are those of the latest steps, and `validation` pairs a step with the validation loss after it.
    """
    steps = np.array([point for point in enumerate(losses, last_step - len(losses) + 1) if math.isfinite(point[1])])

    def averaged(count: int) -> list[tuple[float, float]]:
        return [tuple(part.mean(0)) for part in np.array_split(steps, min(count, len(steps)))] if len(steps) else []

    series = {"each": averaged(MOST_POINTS), "smooth": averaged(SMOOTH_POINTS)}
    series["validation"] = [point for point in validation if math.isfinite(point[1])]
    values = [value for points in series.values() for _, value in points] or [0]
    low, span, end = min(*values, 0), (max(values) - min(*values, 0)) or 1, max(last_step, 1)
    placed = {
        name: [(round(WIDTH * step / end, 1), round(HEIGHT * (1 - (value - low) / span), 1)) for step, value in points]
        for name, points in series.items()
    }
    fractions = [number / TICKS for number in range(TICKS + 1)]
    return template("curve.svg").render(
        width=WIDTH,
        height=HEIGHT,
        levels=[(HEIGHT * (1 - fraction), f"{low + fraction * span:.3g}") for fraction in fractions],
        marks=[(WIDTH * step / end, f"{step:,}") for step in sorted({round(fraction * end) for fraction in fractions})],
        **placed,
    )
