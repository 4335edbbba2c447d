"""Resizing along one axis, where each new element is a weighted sum of a few old ones, its taps."""

import math

import numpy as np

from benday.ir.graph import Tensor
from benday.ir.types import INT64, Array
from benday.ops.compose import reshape, total


def interpolation_taps(
    sources: Array,
    old_size: int,
    is_cubic: bool,
    cubic_coefficient: float = -0.75,
    stretch: float = 1,
    excludes_outside: bool = False,
) -> tuple[Array, Array]:
    """Return the taps and their weights for new elements that lie at `sources` on the old axis.

    A `stretch` below 1 widens the filter, against aliasing.
    """
    reach = math.ceil((2 if is_cubic else 1) / stretch)
    taps = np.floor(sources)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(taps - sources[:, None]) * stretch
    if is_cubic:
        a = cubic_coefficient
        near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    else:
        weights = np.maximum(1 - distance, 0)
    if excludes_outside:
        weights = weights * ((taps >= 0) & (taps < old_size))
    sums = weights.sum(axis=1, keepdims=True)
    heaviest = np.take_along_axis(taps, weights.argmax(axis=1, keepdims=True), axis=1)
    taps = np.where(weights == 0, heaviest, taps)  # or a neighbour that is not finite would corrupt the element
    return taps, weights / np.where(sums == 0, 1, sums)


def gather_taps(x: Tensor, axis: int, taps: Array) -> Tensor:
    """Read `x` at the taps. One that lies outside reads the element at the edge."""
    return x.apply("Gather", x.graph.constant(np.clip(taps, 0, x.shape[axis] - 1), INT64), axis=axis)


def weighted_taps(x: Tensor, axis: int, taps: Array, weights: Array) -> Tensor:
    by_tap = reshape(x.graph.constant(weights, x.dtype), (*weights.shape, *[1] * (x.rank - axis - 1)))
    return total(gather_taps(x, axis, taps) * by_tap, [axis + 1], keepdims=False)
