"""Checks what a caller asks for and gives, against what the model has."""

from collections.abc import Collection, Iterable

from benday.base.errors import InputError, suggest
from benday.ir.arrays import as_numbers, converted
from benday.ir.types import BOOL, FLOAT32, INT64, Array, is_float
from benday.models.model import Model
from benday.runtime.batches import Batch, check_present, check_shapes, first_of_series, require_mapping
from benday.training.losses.built_in import Loss, tensor_name
from benday.training.losses.gradient_cache import FeatureObjective
from benday.training.losses.objectives import FunctionObjective, Objective
from benday.training.step_spec import GRADIENT, EntryPoint


class InputValidator:
    """Checks the names that a caller asks for, and converts its batches to the model's types."""

    def __init__(self, model: Model, loss: Objective | str | None = None, kv_cache: Collection[str] = ()) -> None:
        """No caller gives the inputs that are `kv_cache`."""
        self._kv_cache = kv_cache
        self._model, self._loss = model.without_arrays(model.arrays), loss
        self.names = dict.fromkeys(model.tensor_names)
        self._texts = model.text_tensors()
        self.signatures = model.declared_inputs
        self._required: dict[EntryPoint, list[str]] = {}
        self._defaulted = [name for name in self.signatures if name in model.roles]

    def output_names(self, outputs: Iterable[str] | str, argument: str, gradients: bool = False) -> tuple[str, ...]:
        given = [outputs] if isinstance(outputs, str) or not isinstance(outputs, Iterable) else outputs
        names = tuple(dict.fromkeys(tensor_name(entry, f"An entry of {argument}") for entry in given))
        for name in names:
            if (plain := name.removeprefix(GRADIENT) if gradients else name) not in self.names:
                raise InputError(f"{argument} names {plain!r}, which the model lacks. {suggest(plain, self.names)}")
        return names

    def with_texts(self, results: dict[str, Array]) -> dict[str, Array]:
        """Kernels give a label that is a string as its number."""
        for name in self._texts.keys() & results.keys() if self._texts else ():
            results[name] = self._texts[name][results[name], ...]
        return results

    def required_inputs(self, entry_point: EntryPoint) -> list[str]:
        """Return the arrays that the entry point needs in a batch. Refuse it if it needs unsupported ops."""
        if entry_point not in self._required:
            model, loss = self._model, entry_point.loss or self._loss
            labels = loss.arrays_read() if entry_point.with_loss and isinstance(loss, Objective) else []
            if entry_point.yields_features and isinstance(loss, FeatureObjective):
                labels = list(loss.arrays_of_features)
            wanted = [*entry_point.wanted(loss), *labels]
            model.check_supported(wanted, trains=entry_point.has_gradients)
            read = model.sources_of(wanted)
            self._required[entry_point] = [name for name in model.inputs if name in read and name not in self._kv_cache]
            self._required[entry_point] += [name for name in labels if name not in self.names]
        return self._required[entry_point]

    def _is_for_objective(self, name: object, value: object) -> bool:
        """Return whether an entry of a batch is an array of numbers. Texts and the like are passed over."""
        if not isinstance(name, str):
            return False
        if name in self._model.roles:
            raise InputError(f"The batch has {name!r}, which is a weight of the model. Give that array another name.")
        try:
            as_numbers(name, value)
        except InputError:
            return False
        return True

    def arrays(self, entry_point: EntryPoint, batch: Batch, in_series: bool = False) -> dict[str, Array]:
        """Return the batch's arrays that the entry point reads, checked and converted.

        In a series, each has a leading axis of steps.
        """
        require_mapping(batch)
        names = self.required_inputs(entry_point)
        check_present(batch, names)
        # ONNX lets a caller override an initializer that is also listed as an input.
        overridden = [name for name in self._defaulted if name in batch]
        if overridden and entry_point.purpose != "run":
            raise InputError(f"The batch has {overridden[0]!r}, which is an initializer. Set it in trainer.parameters.")
        arrays, loss = {}, entry_point.loss or self._loss
        if entry_point.with_loss and isinstance(loss, FunctionObjective):  # it may read any of them
            names = [*names, *(name for name in batch if self._is_for_objective(name, batch[name]))]
        for name in dict.fromkeys((*names, *overridden)):
            array = as_numbers(name, batch[name])
            if name in self.signatures:
                dtype = self.signatures[name].dtype
            elif isinstance(loss, Loss):
                dtype = loss.label_dtype(array.dtype)
            else:
                dtype = FLOAT32 if is_float(array.dtype) else BOOL if array.dtype == BOOL else INT64
            arrays[name] = converted(name, array, dtype)
        check_shapes(first_of_series(arrays) if in_series else arrays, self.signatures)
        return arrays
