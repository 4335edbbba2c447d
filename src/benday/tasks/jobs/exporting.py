"""`export`, which converts a model with no training."""

from pathlib import Path

from benday.base.claims import claiming
from benday.base.errors import ModelError
from benday.base.files import PathLike
from benday.base.mapped import files_behind
from benday.base.progress import activity
from benday.formats.onnx.reading import Source
from benday.ir.types import FLOAT32, Array
from benday.models.exporting import OutputFormat, TunedModel, format_for, format_named
from benday.models.loading import load
from benday.models.model import Model
from benday.runtime.training.finite import require_finite_merge
from benday.tasks.config.recording import with_own_task_record
from benday.tasks.config.restoring import may_be_of_pretrained, restored

#: The formats that are written from an architecture's modules, and not from a graph.
MERGED_FORMATS, ADAPTER_FORMATS = ("transformers", "gguf"), ("peft", "gguf-lora")


def convert(model: Model, path: PathLike, format: str | None, dtype: str | None) -> OutputFormat:
    """Write the model, and return the format that it was written in."""
    is_onnx_of_pretrained = may_be_of_pretrained(model)
    writer = format_named(format_for(path, format, bool(model.pretrained) or is_onnx_of_pretrained), dtype)
    writer.check_path(path)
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
        return array.astype(FLOAT32) if name in model.low_precision_names else array

    tuned = TunedModel(model, array_of, changeable=(), sources=files_behind(model.arrays.values()))
    with claiming(path), activity(f"Writing {Path(path).name}"):
        writer.check(tuned, path)
        require_finite_merge(model, array_of)
        writer.write(tuned, path)
    return writer


def export(model: Model | Source, path: PathLike, *, format: str | None = None, dtype: str | None = None) -> None:
    """Write a model in another format or type, atomically. Adapters are merged, unless the format is one for adapters.

    Without a `format`, the endings .onnx and .gguf decide, and any other name for a pretrained model is a transformers
    folder. `dtype` is float32, bfloat16 or float16, and for GGUF also q8_0, q4_0 or q4_k_m. GGUF's default is float16.
    """
    convert(model if isinstance(model, Model) else load(model), path, format, dtype)
