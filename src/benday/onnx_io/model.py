"""The public face of a loaded model."""

from collections.abc import Iterable, Mapping

from benday.errors import InputError
from benday.files import PathLike
from benday.ir.types import Array
from benday.onnx_io.document import Document
from benday.onnx_io.lora import add_adapters
from benday.onnx_io.priorities import write_priorities
from benday.onnx_io.protos import Signature
from benday.onnx_io.reading import Source, read_document
from benday.onnx_io.writing import write_document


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
        return {name: self._document.arrays[name] for name in self._document.parameter_names}

    def prefer_inplace(self, tensor: str, priorities: Mapping[str, float]) -> None:
        """Set priorities for the in-place variants of the op that produces `tensor`. Zero or less forbids one."""
        write_priorities(self._document.graph, getattr(tensor, "name", tensor), priorities)

    def save(self, path: PathLike) -> None:
        """Write plain ONNX, atomically. Which initializers train is kept in its metadata."""
        write_document(self._document, path, self._document.arrays.__getitem__)

    def __repr__(self) -> str:
        count = sum(array.size for array in self.parameters.values())
        return f"<benday.Model {list(self.inputs)} -> {list(self.outputs)}, {count:,} parameter values>"


def load(source: Source, *, repair: bool = True) -> Model:
    """Load a path, `hf://OWNER/REPO[/FILE]`, bytes or an `onnx.ModelProto`.

    `repair` undoes what exporters do to tied and equal weights.
    """
    return Model(read_document(source, repair))


def lora(model: Model, *, rank: int = 8, alpha: float = 16, targets: Iterable[str] | str | None = None) -> Model:
    """A model whose only parameters are low-rank adapters. `Trainer.export` merges them into the weights."""
    return Model(add_adapters(document_of(model), rank, alpha, targets))


def document_of(model: Model) -> Document:
    if not isinstance(model, Model):
        raise InputError(f"Expected a benday.Model, not {type(model).__name__}. Load it with benday.load first.")
    return model._document
