"""Checks what a caller asks for and gives, against what the model has."""

from collections.abc import Collection, Iterable

from benday.base.errors import InputError, suggest
from benday.formats.onnx.document import Document
from benday.importer.support import check_supported
from benday.ir.arrays import as_numbers, converted
from benday.ir.types import Array
from benday.models.labels import text_tensors
from benday.runtime.batches import Batch, check_present, check_shapes, first_of_series, require_mapping
from benday.training.losses import Loss, tensor_name
from benday.training.recipe import GRADIENT, Request


class InputValidator:
    def __init__(self, document: Document, loss: Loss | str | None = None, carried: Collection[str] = ()) -> None:
        """No caller gives the inputs that are `carried`."""
        self._carried = carried
        self._document, self._loss = document.without_arrays(document.arrays), loss
        self.names = dict.fromkeys(document.tensor_names)
        self._texts = text_tensors(document)
        self.signatures = document.declared_inputs
        self._required: dict[Request, list[str]] = {}
        self._defaulted = [name for name in self.signatures if name in document.roles]

    def output_names(self, outputs: Iterable[str] | str, argument: str, gradients: bool = False) -> tuple[str, ...]:
        given = [outputs] if isinstance(outputs, str) or not isinstance(outputs, Iterable) else outputs
        names = tuple(dict.fromkeys(tensor_name(each, f"An entry of {argument}") for each in given))
        for name in names:
            if (plain := name.removeprefix(GRADIENT) if gradients else name) not in self.names:
                raise InputError(f"{argument} names {plain!r}, which the model lacks. {suggest(plain, self.names)}")
        return names

    def with_texts(self, results: dict[str, Array]) -> dict[str, Array]:
        """Kernels give a label that is a string as its number."""
        for name in self._texts.keys() & results.keys() if self._texts else ():
            results[name] = self._texts[name][results[name], ...]
        return results

    def required_inputs(self, request: Request) -> list[str]:
        """It also refuses a request that needs unsupported ops."""
        if request not in self._required:
            document, loss = self._document, self._loss
            labels = [loss.labels] if request.with_loss and isinstance(loss, Loss) and loss.labels else []
            wanted = [*request.wanted(loss), *labels]
            check_supported(document, wanted, trains=request.has_gradients)
            read = document.sources_of(wanted)
            self._required[request] = [name for name in document.inputs if name in read and name not in self._carried]
            self._required[request] += [name for name in labels if name not in self.names]
        return self._required[request]

    def arrays(self, request: Request, batch: Batch, in_series: bool = False) -> dict[str, Array]:
        """The inputs that the request reads, checked and converted. In a series each has a leading axis of steps."""
        require_mapping(batch)
        names = self.required_inputs(request)
        check_present(batch, names)
        # ONNX lets a caller override an initializer that is also listed as an input.
        overridden = [name for name in self._defaulted if name in batch]
        if overridden and request.purpose != "run":
            raise InputError(f"The batch has {overridden[0]!r}, which is an initializer. Set it in trainer.parameters.")
        arrays = {}
        for name in (*names, *overridden):
            array, loss = as_numbers(name, batch[name]), self._loss
            if name not in self.signatures and isinstance(loss, Loss):
                arrays[name] = converted(name, array, loss.label_dtype(array.dtype))
            else:
                arrays[name] = converted(name, array, self.signatures[name].dtype)
        check_shapes(first_of_series(arrays) if in_series else arrays, self.signatures)
        return arrays
