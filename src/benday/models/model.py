"""The public face of a loaded model."""

from collections.abc import Callable, Collection, Iterable, Mapping

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.mapped import MappedFile, files_behind
from benday.formats.file_names import require_fitting_name
from benday.formats.onnx.document import Document
from benday.formats.onnx.editing import switch_to_inference
from benday.formats.onnx.writing import write_document
from benday.importer.priorities import write_priorities
from benday.ir.arrays import read_only
from benday.ir.network import Signature
from benday.ir.types import Array
from benday.models.generation_record import write_origin
from benday.models.lora import add_adapters, merge_adapters
from benday.models.quantizing import quantized
from benday.models.roles import write_roles


class Model:
    """An ONNX model, from `load` or `Builder.build`. Training never changes it."""

    def __init__(self, document: Document) -> None:
        self._document = document

    @property
    def inputs(self) -> dict[str, Signature]:
        """Name to `(dtype, shape)`. Symbolic dimensions are strings."""
        return self._document.inputs

    @property
    def outputs(self) -> dict[str, Signature]:
        """Name to `(dtype, shape)`. Symbolic dimensions are strings."""
        return self._document.outputs

    @property
    def parameters(self) -> dict[str, Array]:
        """Name to read-only array, for the initializers that train by default."""
        return {name: read_only(self._document.arrays[name]) for name in self._document.parameter_names}

    def prefer_inplace(self, tensor: str, priorities: Mapping[str, float]) -> None:
        """Set priorities for the in-place variants of the op that produces `tensor`. Zero or less forbids one."""
        write_priorities(self._document, getattr(tensor, "name", tensor), priorities)

    def save(self, path: PathLike) -> None:
        """Write plain ONNX, atomically. Which initializers train is kept in its metadata."""
        require_fitting_name(path, "onnx")
        document, arrays = self._document.copy(), self._document.arrays
        _write(
            document,
            path,
            lambda name: arrays[name].astype(document.type_of(name).dtype, copy=False),
            files_behind(arrays.values()),
        )

    def __repr__(self) -> str:
        count = sum(array.size for array in self.parameters.values())
        return f"<benday.Model {list(self.inputs)} -> {list(self.outputs)}, {count:,} parameter values>"


def lora(
    model: Model, *, rank: int = 8, alpha: float = 16, targets: Iterable[str] | str | None = None, seed: int = 0
) -> Model:
    """A model whose only parameters are low-rank adapters. `Trainer.export` merges them into the weights."""
    return Model(add_adapters(document_of(model), rank, alpha, targets, seed=seed))


def quantize(model: Model, *, bits: int = 4, block: int = 32) -> Model:
    """A model whose matrices are frozen, with those of its linear layers in blocks of 4 or 8 bits."""
    return Model(quantized(document_of(model), bits, block))


def document_of(model: Model) -> Document:
    if not isinstance(model, Model):
        raise InputError(f"Expected a benday.Model, not {type(model).__name__}. Load it with benday.load first.")
    return model._document


def _write(
    document: Document, path: PathLike, array_of: Callable[[str], Array], sources: Collection[MappedFile]
) -> None:
    write_roles(document)
    write_origin(document)
    write_document(document, path, array_of, sources)


def write_for_inference(
    source: Document, path: PathLike, array_of: Callable[[str], Array], sources: Collection[MappedFile]
) -> None:
    """With those arrays, dropout off, running statistics in use and adapters merged."""
    document = source.copy()
    switch_to_inference(document)
    _write(document, path, merge_adapters(document, array_of), sources)
