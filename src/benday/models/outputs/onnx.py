"""One ONNX file for inference, with adapters merged."""

from pathlib import Path

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.options import option
from benday.models.exporting import OutputFormat, TunedModel

#: Those of a pretrained model's own files.
PRETRAINED_SUFFIXES = (".json", ".txt", ".model", ".jinja")


class Onnx(OutputFormat):
    name, suffix = "onnx", ".onnx"

    def check(self, tuned: TunedModel, path: PathLike) -> None:
        super().check(tuned, path)
        if tuned.model.pretrained and Path(path).suffix.lower() in PRETRAINED_SUFFIXES:
            raise InputError(
                f"{str(path)!r} is no name for the format 'onnx'. Choose another name or {option('format')}."
            )

    def write(self, tuned: TunedModel, path: PathLike) -> None:
        self.check_path(path)
        tuned.model.write_for_inference(path, tuned.array_of, tuned.sources)
