"""The endings by which other programs tell a model's format."""

from pathlib import Path

from benday.base.errors import InputError
from benday.base.files import PathLike

#: Benday writes a model in none of these.
OTHER_FORMATS = (
    *(".gguf", ".ggml", ".safetensors", ".bin", ".pt", ".pth", ".pte", ".ckpt", ".pkl", ".npz", ".npy", ".ort"),
    *(".h5", ".keras", ".tflite", ".mlmodel", ".mlpackage", ".engine", ".zip", ".tar", ".gz"),
)


def require_fitting_name(path: PathLike, format: str) -> None:
    """Refuse a name that promises another format than the one that will be written."""
    suffix = Path(path).suffix.lower()
    if suffix in OTHER_FORMATS or (suffix == ".onnx" and format != "onnx"):
        remedy = "End it in .onnx" if format == "onnx" else "Give the folder a name with no such ending"
        raise InputError(f"{str(path)!r} is no name for the format {format!r}. {remedy}, or choose another --format.")
