"""Keeps weights that training has made NaN or infinite out of every file."""

from collections.abc import Callable, Iterable

import numpy as np

from benday.base.errors import NonFiniteError
from benday.ir.arrays import is_finite
from benday.ir.types import Array
from benday.models.adapters import ArrayOf
from benday.models.model import Model
from benday.models.modules.model import ModuleModel


class FiniteGuard:
    """Remembers which values were not finite at the start, and refuses any new ones."""

    def __init__(self, names: Iterable[str], array_of: Callable[[str], Array]) -> None:
        #: A model may come with some, such as a mask's. They may stay as they are.
        self._given = {name: array.copy() for name in names if not is_finite(array := array_of(name))}

    def require(self, names: Iterable[str], array_of: Callable[[str], Array]) -> None:
        for name in names:
            _require_no_new(name, array_of(name), self._given.get(name, np.zeros(())))


def require_finite_merge(model: Model, array_of: ArrayOf, stored_of: ArrayOf) -> None:
    """Finite adapters may overflow in their product, or in the base's type. See `TunedModel` for the arguments."""
    merged_of = model.merged_weights(array_of)
    pieces_of = model.merged_weights(stored_of).pieces if isinstance(model, ModuleModel) else None
    for name in model.adapted_names:
        with np.errstate(over="ignore", invalid="ignore"):
            if not (pieces_of and all(map(is_finite, pieces_of(name)))):  # which needs little memory
                _require_no_new(name, merged_of(name), array_of(name))


def _require_no_new(name: str, array: Array, given: Array) -> None:
    if not is_finite(array) and not np.all(np.isfinite(array) | (array == given) | (np.isnan(array) & np.isnan(given))):
        raise NonFiniteError(
            f"The weight {name!r} is no longer finite, so these weights are not written. Lower the learning rate, "
            "clip the gradients, or look for an op whose gradient is infinite on this data, such as a Sqrt of zero."
        )
