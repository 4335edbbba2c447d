"""Tells whether one step's validation score is better than another's beyond noise.

A small validation set favours some step by luck, and the last step is usually the best, since its learning rate has
decayed. So an earlier step is kept only if a paired test on the same rows says that it is better.
"""

import math
from collections.abc import Sequence

import numpy as np

from benday.ir.types import Array

#: The rows' errors are summed into at most so many folds, which a training checkpoint can hold.
FOLDS = 64
#: A difference counts if it is so many standard errors from zero. Among many rows, four must get worse for that.
STANDARD_ERRORS = 1.9


def fold_errors(errors: Array, groups: Array) -> list[float]:
    """Sum the errors into folds. Those of one group, such as copies of a row, go into one fold."""
    return [float(total) for total in np.bincount(groups.astype(np.int64) % FOLDS, errors)]


def is_worse_beyond_noise(errors: Sequence[float], other_errors: Sequence[float]) -> bool:
    """Compare the errors of two models on the same folds, by a paired t-test."""
    differences = np.subtract(errors, other_errors)
    if len(differences) < 2:
        return False
    standard_error = differences.std(ddof=1) / math.sqrt(len(differences))
    return bool(differences.mean() > STANDARD_ERRORS * standard_error)
