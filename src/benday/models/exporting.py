"""The formats in which a tuned model can be written."""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from benday.base.errors import InputError, suggest
from benday.base.files import PathLike, check_writable
from benday.base.folders import check_folder
from benday.base.mapped import MappedFile
from benday.formats.file_names import require_fitting_name
from benday.formats.onnx.document import Document
from benday.ir.types import Array
from benday.models.model import write_for_inference
from benday.models.pretrained.peft_writing import check_adapter, write_adapter
from benday.models.pretrained.writing import check_checkpoint, write_checkpoint

Format = Literal["onnx", "transformers", "peft"]
#: Those of a checkpoint's own files.
CHECKPOINT_SUFFIXES = (".json", ".txt", ".model", ".jinja")


def check_output(path: PathLike, format: Format, spared: Iterable[PathLike] = ()) -> None:
    if format not in get_args(Format):
        raise InputError(f"format is {format!r}. {suggest(str(format), get_args(Format))}")
    require_fitting_name(path, format)
    (check_writable if format == "onnx" else check_folder)(path, spared)


@dataclass(frozen=True)
class Export:
    document: Document
    array_of: Callable[[str], Array]
    changeable: Collection[str]  # the weights that may no longer be the document's
    sources: Collection[MappedFile]

    def check(self, path: PathLike, format: Format) -> None:
        """All that can be known before training."""
        source = self.document.pretrained
        require_fitting_name(path, format)
        if source and format == "onnx" and Path(path).suffix.lower() in CHECKPOINT_SUFFIXES:
            raise InputError(f"{str(path)!r} is no name for the format {format!r}. Choose another name or --format.")
        if format == "transformers":
            check_checkpoint(self.document, self.array_of)
        elif format == "peft":
            check_adapter(self.document, self.changeable)
        if source and format != "onnx" and (format == "peft" or source.is_adapter):
            check_folder(path, spared=filter(os.path.isabs, [source.base]))

    def write(self, path: PathLike, format: Format) -> None:
        self.check(path, format)
        if format == "transformers":
            write_checkpoint(self.document, path, self.array_of, self.sources)
        elif format == "peft":
            write_adapter(self.document, path, self.array_of, self.changeable)
        else:
            check_output(path, format)
            write_for_inference(self.document, path, self.array_of, self.sources)
