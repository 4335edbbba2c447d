"""`export`, which converts a model with no training."""

import os
from collections.abc import Iterator
from pathlib import Path

from benday.base.claims import claiming
from benday.base.errors import ModelError
from benday.base.files import PathLike
from benday.base.mapped import copied_out, files_behind
from benday.base.progress import activity
from benday.formats.gguf.locating import part_names
from benday.formats.onnx.reading import Source
from benday.ir.types import FLOAT32, Array
from benday.models.exporting import OutputFormat, TunedModel, format_for, format_named
from benday.models.loading import load
from benday.models.model import Model
from benday.models.onnx.model import OnnxModel
from benday.runtime.training.finite import require_finite_merge
from benday.tasks.config.recording import with_own_task_record
from benday.tasks.config.restoring import may_be_of_pretrained, restored

#: The formats that are written from an architecture's modules, and not from a graph.
MERGED_FORMATS, ADAPTER_FORMATS = ("transformers", "gguf"), ("peft", "gguf-lora")


def _inputs_of(model: Model, source: Model | Source) -> Iterator[PathLike]:
    """Yield the local files and folders that the model was read from. A conversion may lose what they hold."""
    if isinstance(source, str | os.PathLike) and os.path.exists(source):
        yield source
    if isinstance(model, OnnxModel) and model.onnx_graph.path:
        yield model.onnx_graph.path
    if model.pretrained and (base := Path(model.pretrained.base)).is_absolute():
        yield from (base.parent / name for name in part_names(base.name))


def convert(
    model: Model, source: Model | Source, path: PathLike, format: str | None, dtype: str | None
) -> OutputFormat:
    """Write the model that came from `source`, and return the format that it was written in."""
    is_onnx_of_pretrained = may_be_of_pretrained(model)
    writer = format_named(format_for(path, format, bool(model.pretrained) or is_onnx_of_pretrained), dtype)
    writer.check_path(path, spared=_inputs_of(model, source))
    if writer.name in ADAPTER_FORMATS and is_onnx_of_pretrained:
        raise ModelError(
            f"An ONNX file does not hold its adapters apart from their base, as the format {writer.name!r} needs. "
            "Write the format 'transformers' or 'gguf'."
        )
    if writer.name in MERGED_FORMATS and not model.pretrained:
        model = restored(model)
    if writer.name == "onnx" and model.pretrained:
        model = with_own_task_record(model)

    def array_of(name: str) -> Array:
        array = model.arrays[name]
        return copied_out(array, FLOAT32) if name in model.low_precision_names else array

    tuned = TunedModel(model, array_of, model.arrays.__getitem__, (), files_behind(model.arrays.values()))
    with claiming(path), activity(f"Writing {Path(path).name}"):
        writer.check(tuned, path)
        require_finite_merge(model, array_of, tuned.stored_of)
        writer.write(tuned, path)
    return writer


def export(model: Model | Source, path: PathLike, *, format: str | None = None, dtype: str | None = None) -> None:
    """Write a model in another format or type, atomically. Adapters are merged, unless the format is one for adapters.

    Without a `format`, the endings .onnx and .gguf decide, and any other name for a pretrained model is a transformers
    folder. `dtype` is float32, bfloat16 or float16, and for GGUF also q8_0, q4_0 or q4_k_m. GGUF's default is float16.
    The output may not replace the model's own files.
    """
    convert(model if isinstance(model, Model) else load(model), model, path, format, dtype)
