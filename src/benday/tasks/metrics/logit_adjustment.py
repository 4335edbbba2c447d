"""Moving a head's bias in favour of rare classes.

A model soon knows its few rare rows by heart. From then on their weights in the loss do nothing, and it ranks new rows
well but seldom calls one rare. Only validation rows show by how much.
"""

import numpy as np

from benday.ir.types import Array
from benday.tasks.task import probabilities

LARGEST_FACTOR, HALVINGS = 16.0, 40


def balancing_offsets(scores: Array, labels: Array, weights: Array) -> Array:
    """Return the multiple of log `weights` that, added to the logits, gives the least class-balanced cross-entropy.

    It is a single number, so a few rows suffice to fit it, and their own metrics gain little from it.
    """
    direction, shares = np.log(weights / weights.min()), 1 / np.bincount(labels)[labels]
    if not np.ptp(direction[labels]):
        return np.zeros(len(direction))
    low, high = -LARGEST_FACTOR, LARGEST_FACTOR
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        slope = shares @ (probabilities(scores + middle * direction) @ direction - direction[labels])
        low, high = (low, middle) if slope > 0 else (middle, high)
    return np.asarray(low * direction)
