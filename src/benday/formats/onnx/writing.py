"""From an `OnnxGraph` to a plain ONNX file."""

import re
import shutil
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from benday.base import platforms
from benday.base.files import PathLike, check_writable, real_path, replacing
from benday.base.mapped import MappedFile, in_pieces, require_unchanged
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.own_functions import with_functions
from benday.formats.onnx.protos import numpy_dtype
from benday.formats.onnx.wire import write_model
from benday.ir.arrays import raw_bytes
from benday.ir.types import SUPPORTED, Array

#: Protobuf stops at 2 GiB. Above this, tensors go to a file beside the model.
INLINE_BYTES = 2**31 - 2**27
SMALL_TENSOR_BYTES = 1024  # these stay inline, where shape inference can read them
PAGE_BYTES = 4096


def write_graph(
    onnx_graph: OnnxGraph, path: PathLike, array_of: Callable[[str], Array], sources: Collection[MappedFile]
) -> None:
    """Write the model to `path`, and its tensors to a data file beside it if they are too large.

    Each data file has a new name and is complete before the model that names it appears, so the pair is atomic.
    `sources` are the files in which the arrays lie.
    """
    require_unchanged(sources)
    check_writable(path)
    target = real_path(path)
    onnx_graph = with_functions(onnx_graph)

    proto, data = onnx_graph.skeleton, target.with_name(f"{target.name}.{uuid.uuid4().hex[:12]}.data")
    tensors = list(proto.graph.initializer)
    sizes: list[int | None] = [None] * len(tensors)
    if proto.ByteSize() + sum(map(_declared_bytes, tensors)) > INLINE_BYTES:
        _write_beside(proto, data, array_of)
        with suppress(OSError):  # it holds what the model that it replaces held
            shutil.copymode(target, data)
    else:
        for position, tensor in enumerate(tensors):
            if numpy_dtype(tensor.data_type) in SUPPORTED:
                sizes[position] = _declared_bytes(tensor)
            else:
                _fill(tensor, array_of(tensor.name))
    names = [tensor.name for tensor, size in zip(tensors, sizes, strict=True) if size is not None]
    with replacing(path) as file:
        write_model(file, proto, sizes, map(array_of, names))
        require_unchanged(sources)
    for sibling in target.parent.iterdir():
        if sibling != data and re.fullmatch(rf"{re.escape(target.name)}\.[0-9a-f]{{12}}\.data", sibling.name):
            platforms.remove(sibling)


def _declared_bytes(tensor: onnx.TensorProto) -> int:
    size = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    for extent in tensor.dims:
        size *= extent
    return int(size)


def _fill(tensor: onnx.TensorProto, array: Array) -> None:
    filled = numpy_helper.from_array(array)
    filled.ClearField("dims")
    tensor.MergeFrom(filled)


def _write_beside(proto: onnx.ModelProto, data: Path, array_of: Callable[[str], Array]) -> None:
    with replacing(data) as file:
        for tensor in proto.graph.initializer:
            array = array_of(tensor.name)
            if array.nbytes <= SMALL_TENSOR_BYTES:
                _fill(tensor, array)
                continue
            file.write(bytes(-file.tell() % PAGE_BYTES))
            offset = file.tell()
            if array.dtype in SUPPORTED:
                file.writelines(map(raw_bytes, in_pieces(array)))
            else:
                file.write(numpy_helper.from_array(array).raw_data)
            length = file.tell() - offset
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
