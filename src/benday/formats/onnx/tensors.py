"""From a tensor of a file to an array."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benday.base.errors import ModelError
from benday.base.mapped import MappedFile, can_map_another
from benday.formats.onnx.protos import numpy_dtype
from benday.ir.types import SUPPORTED, Array

#: Smaller tensors are copied, so that a few constants do not tie a trainer to the file.
SMALLEST_MAPPED = 4096


@dataclass(frozen=True)
class Origin:
    """Where a model's file lies. `fetch` brings a file of external data there, if it is not yet."""

    path: Path
    fetch: Callable[[str], object] = str
    mapped: dict[Path, MappedFile] = field(default_factory=dict)


def read_tensor(tensor: onnx.TensorProto, origin: Origin | None, content: Array | None = None) -> Array:
    """Return a tensor of the file as an array. `content` is its raw data, if that was read apart from it."""
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a dimension is negative")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            content = _map_external(tensor, origin)
        if content is None:
            return numpy_helper.to_array(tensor)
        if (dtype := numpy_dtype(tensor.data_type)) is not None and dtype in SUPPORTED:
            return content.view(dtype).reshape(tensor.dims)
        packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(content))
        return numpy_helper.to_array(packed)
    except (ValueError, TypeError, KeyError, OSError, OverflowError) as error:
        raise ModelError(
            f"The tensor {tensor.name!r} of shape {list(tensor.dims)} cannot be read: {error}. "
            "Download or export the model again, with any data files beside it."
        ) from error


def _map_external(tensor: onnx.TensorProto, origin: Origin | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries["location"])
    if origin is None:
        raise ValueError(f"its data is in {str(location)!r}, so the model must be loaded by its path")
    outside = ValueError(f"its data is in {str(location)!r}, outside the model's folder")
    if location.anchor or ".." in location.parts:
        raise outside
    origin.fetch(location.as_posix())
    path = (origin.path.parent / location).resolve()
    is_near = path.is_relative_to(origin.path.parent.resolve()) or path.parent == origin.path.resolve().parent
    if not is_near and not _lie_in_one_cache(origin.path, path):
        raise outside
    offset, dtype = int(entries.get("offset", 0)), numpy_dtype(tensor.data_type)
    length = int(entries.get("length", path.stat().st_size - offset))
    needed = math.prod(tensor.dims) * dtype.itemsize if dtype is not None and dtype in SUPPORTED else length
    if offset < 0 or needed > min(length, path.stat().st_size - offset):
        raise ValueError(f"it needs {needed:,} bytes from offset {offset:,} of {str(location)!r}, which is too short")
    if needed < SMALLEST_MAPPED or not (path in origin.mapped or can_map_another()):
        return np.fromfile(path, np.uint8, needed, offset=offset)
    if path not in origin.mapped:
        origin.mapped[path] = MappedFile.of(path)
    return np.frombuffer(origin.mapped[path], np.uint8, needed, offset)


def _lie_in_one_cache(model: Path, data: Path) -> bool:
    """Return whether `data` is a blob of the hub's cache that holds `model`.

    A snapshot's files there are links to blobs: the repository's own, or those that all share.
    """
    snapshots = (parent for parent in model.parents if parent.match("models--*/snapshots"))
    stores = (folder / "blobs" for snapshot in snapshots for folder in snapshot.parents[:2])
    return any(data.is_relative_to(store.resolve()) for store in stores)
