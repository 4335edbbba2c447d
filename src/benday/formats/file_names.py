"""The endings by which other programs tell a model's format."""

from pathlib import Path

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.options import option

MODEL_SUFFIXES = (
    ".onnx",
    *(".gguf", ".ggml", ".safetensors", ".bin", ".pt", ".pth", ".pte", ".ckpt", ".pkl", ".npz", ".npy", ".ort"),
    *(".h5", ".keras", ".tflite", ".mlmodel", ".mlpackage", ".engine", ".zip", ".tar", ".gz"),
)


def require_fitting_name(path: PathLike, format: str, own_suffix: str) -> None:
    """Refuse a name that promises another format than the one that will be written. A folder has no `own_suffix`."""
    suffix = Path(path).suffix.lower()
    if suffix in MODEL_SUFFIXES and suffix != own_suffix:
        remedy = f"End it in {own_suffix}" if own_suffix else "Give the folder a name with no such ending"
        raise InputError(
            f"{str(path)!r} is no name for the format {format!r}. {remedy}, or choose another {option('format')}."
        )
