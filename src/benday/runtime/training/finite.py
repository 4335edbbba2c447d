"""Keeps weights that training has made NaN or infinite out of every file."""

from collections.abc import Callable, Iterable

import numpy as np

from benday.base.errors import NonFiniteError
from benday.ir.arrays import is_finite
from benday.ir.types import Array
from benday.models.model import Model


class FiniteGuard:
    """Remembers which values were not finite at the start, and refuses any new ones."""

    def __init__(self, names: Iterable[str], array_of: Callable[[str], Array]) -> None:
        #: A model may come with some, such as a mask's. They may stay as they are.
        self._given = {name: array.copy() for name in names if not is_finite(array := array_of(name))}

    def require(self, names: Iterable[str], array_of: Callable[[str], Array]) -> None:
        for name in names:
            _require_no_new(name, array_of(name), self._given.get(name, np.zeros(())))


def require_finite_merge(model: Model, array_of: Callable[[str], Array]) -> None:
    """Finite adapters may overflow in their product, or in the base's type."""
    merged_of = model.merged_weights(array_of)
    for name in model.adapted_names:
        with np.errstate(over="ignore", invalid="ignore"):
            _require_no_new(name, merged_of(name), array_of(name))


def _require_no_new(name: str, array: Array, given: Array) -> None:
    if not is_finite(array) and not np.all(np.isfinite(array) | (array == given) | (np.isnan(array) & np.isnan(given))):
        raise NonFiniteError(
            f"The weight {name!r} is no longer finite, so these weights are not written. Lower the learning rate, "
            "clip the gradients, or look for an op whose gradient is infinite on this data, such as a Sqrt of zero."
        )
