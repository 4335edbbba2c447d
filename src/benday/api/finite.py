"""Keeps weights that training has made NaN or infinite out of every file."""

from collections.abc import Callable, Iterable

import numpy as np

from benday.base.errors import NonFiniteError
from benday.ir.arrays import is_finite
from benday.ir.types import Array


class FiniteGuard:
    def __init__(self, names: Iterable[str], array_of: Callable[[str], Array]) -> None:
        self._names = list(names)
        #: A model may come with some, such as a mask's. They may stay as they are.
        self._given = {name: array.copy() for name in self._names if not is_finite(array := array_of(name))}

    def spoiled(self, array_of: Callable[[str], Array]) -> str | None:
        """The first weight with a value that is newly not finite."""
        for name in self._names:
            if not is_finite(array := array_of(name)):
                given = self._given.get(name, np.zeros(()))
                if not np.all(np.isfinite(array) | (array == given) | (np.isnan(array) & np.isnan(given))):
                    return name
        return None

    def require(self, array_of: Callable[[str], Array]) -> None:
        if name := self.spoiled(array_of):
            raise NonFiniteError(
                f"The weight {name!r} is no longer finite, so these weights are not written. Lower the learning rate, "
                "clip the gradients, or look for an op whose gradient is infinite on this data, such as a Sqrt of zero."
            )
