"""Writing a trainer's weights as a model, once they are known to be finite."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from benday.base.files import PathLike
from benday.base.mapped import copied_out, require_unchanged
from benday.ir.types import Array
from benday.models.exporting import TunedModel, format_for, format_named
from benday.runtime.training.finite import FiniteGuard, require_finite_merge
from benday.runtime.training.state import TrainState

#: Values that take the place of some of the trainer's weights. They are read one at a time.
Overrides = Mapping[str, Any]


class ModelExporter:
    """Make it before the first step, since it notes which weights the model came with that are not finite."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._guard = FiniteGuard(state.weight_names, partial(self._stored, {}))

    def _stored(self, overrides: Overrides, name: str) -> Array:
        """Return one of the model's arrays in the type that its file has, or in 16 bits if it is frozen so."""
        state, step_spec = self._state, self._state.engine.step_spec
        if name not in step_spec.weights:
            return state.model.arrays[name]
        weight = state.checked_value(name, overrides[name]) if name in overrides else state.weight(name)
        if weight.dtype == step_spec.stored_as.get(name):
            return weight
        with np.errstate(over="ignore"):  # the guard reports it
            return weight.astype(step_spec.weights[name].dtype, copy=False)

    def _array(self, overrides: Overrides, name: str) -> Array:
        """Return one of the model's arrays in the type that its file has."""
        array, step_spec = self._stored(overrides, name), self._state.engine.step_spec
        is_narrow = name in step_spec.stored_as and array.dtype != step_spec.weights[name].dtype
        return copied_out(array, step_spec.weights[name].dtype) if is_narrow else array

    def require_finite(self, overrides: Overrides | None = None, merged: bool = True) -> None:
        """Raise if training has made a weight NaN or infinite, or if merging the adapters would."""
        state, stored_of = self._state, partial(self._stored, overrides or {})
        require_unchanged(state.engine.store.files)  # or what another file holds could pass for divergence
        state.engine.store.flush()
        self._guard.require(state.weight_names, stored_of)
        if merged and state.model.adapted_names:
            require_finite_merge(state.model, partial(self._array, overrides or {}), stored_of)

    def write(self, path: PathLike, format: str | None, dtype: str | None, overrides: Overrides) -> None:
        state = self._state
        writer = format_named(format_for(path, format, is_pretrained=bool(state.model.pretrained)), dtype)
        state.make_space_for_whole_tensors()
        self.require_finite(overrides)
        array_of, stored_of = partial(self._array, overrides), partial(self._stored, overrides)
        tuned = TunedModel(state.model, array_of, stored_of, state.weight_names, state.engine.store.files)
        writer.check(tuned, path)
        writer.write(tuned, path)
