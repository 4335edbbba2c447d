"""From a file, bytes or a protobuf message to a `Document`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from benday.errors import InputError, ModelError
from benday.files import PathLike
from benday.ir.types import SUPPORTED, Array
from benday.onnx_io.document import Document, Role, read_only
from benday.onnx_io.functions import check_extent, inline_local_functions
from benday.onnx_io.protos import all_nodes, metadata_of, numpy_dtype, opsets_of, sort_nodes, subgraphs
from benday.onnx_io.repair import note_lost_information, repair
from benday.onnx_io.roles import decide_roles

METADATA_KEY = "benday.parameters"
METADATA_VERSION = 1
DATA_FIELDS = (
    "raw_data",
    "float_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "double_data",
    "string_data",
    "external_data",
    "data_location",
)

Source = PathLike | bytes | onnx.ModelProto


def read_document(source: Source, should_repair: bool) -> Document:
    proto, origin = _parse(source)
    check_extent(proto)
    inline_local_functions(proto)
    _check_opset(proto)
    arrays = {}
    for tensor in proto.graph.initializer:
        if tensor.name in arrays:
            raise ModelError(f"The model has two initializers named {tensor.name!r}. Rename one.")
        arrays[tensor.name] = read_only(_read_tensor(tensor, origin))
        for name in DATA_FIELDS:
            tensor.ClearField(name)
    for tensor in _embedded_tensors(proto):
        array = _read_tensor(tensor, origin)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    # Clearing a field frees nothing; parsing again lets go of the file's bytes.
    document = Document(onnx.ModelProto.FromString(proto.SerializeToString()), arrays)
    del proto
    sort_nodes(document.graph)
    _check_nodes(document.skeleton)
    if METADATA_KEY in metadata_of(document.skeleton):
        _read_roles(document)
    elif should_repair:
        repair(document)
    else:
        document.roles = decide_roles(document)
    note_lost_information(document)
    return document


def _parse(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)
        return proto, None
    if isinstance(source, bytes | bytearray | memoryview):
        subject, origin, content = "The data", None, bytes(source)
    elif isinstance(source, str) or hasattr(source, "__fspath__"):
        subject, origin = f"The file {str(source)!r}", Path(source)
        try:
            content = Path(source).read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"{subject} cannot be read ({error}). Check the path.") from error
    else:
        raise InputError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    problem = f"{subject} ({len(content):,} bytes) is truncated or is not an ONNX model. Download or export it again."
    try:
        proto.ParseFromString(content)
    except DecodeError as error:
        raise ModelError(problem) from error
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError(problem)
    return proto, origin


def _check_opset(proto: onnx.ModelProto) -> None:
    newest = onnx.defs.onnx_opset_version()
    opset = opsets_of(proto).get("", newest)
    if min(opsets_of(proto).values(), default=0) < 1 or max(opsets_of(proto).values()) >= 2**31:
        raise ModelError(f"The model has the opsets {opsets_of(proto)}, which cannot be. Export it again.")
    if opset > newest:
        raise ModelError(f"The model has opset {opset}, and the installed onnx knows up to {newest}. Upgrade onnx.")
    if proto.graph.sparse_initializer:
        raise ModelError("The model has sparse initializers, which are not supported. Store them densely.")


def _embedded_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Those in attributes and subgraphs, which stay in the skeleton."""
    for node in all_nodes(proto.graph.node):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _read_tensor(tensor: onnx.TensorProto, origin: Path | None) -> Array:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a dimension is negative")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _map_external(tensor, origin)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OSError, OverflowError) as error:
        raise ModelError(
            f"The tensor {tensor.name!r} of shape {list(tensor.dims)} cannot be read: {error}. "
            "Download or export the model again, with any data files beside it."
        ) from error


def _map_external(tensor: onnx.TensorProto, origin: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries["location"])
    if origin is None:
        raise ValueError(f"its data is in {str(location)!r}, so the model must be loaded by its path")
    path = (origin.parent / location).resolve()
    # In the hub's cache, the model and its data are both links into one other folder.
    is_near = path.is_relative_to(origin.parent.resolve()) or path.parent == origin.resolve().parent
    if location.is_absolute() or ".." in location.parts or not is_near:
        raise ValueError(f"its data is in {str(location)!r}, outside the model's folder")
    offset, dtype = int(entries.get("offset", 0)), numpy_dtype(tensor.data_type)
    whole_bytes = dtype in SUPPORTED
    length = int(entries.get("length", path.stat().st_size - offset))
    needed = math.prod(tensor.dims) * dtype.itemsize if dtype is not None and whole_bytes else length
    if offset < 0 or needed > min(length, path.stat().st_size - offset):
        raise ValueError(f"it needs {needed:,} bytes from offset {offset:,} of {str(location)!r}, which is too short")
    content = np.asarray(np.memmap(path, np.uint8, "r", offset, (needed,))) if needed else np.empty(0, np.uint8)
    if dtype is not None and whole_bytes:
        return content.view(dtype).reshape(tensor.dims)
    return numpy_helper.to_array(
        onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(content))
    )


def _check_nodes(proto: onnx.ModelProto) -> None:
    """Counts of inputs and types of attributes, by ONNX's own schemas. Unknown ops are the importer's to list."""
    opsets = opsets_of(proto)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
    for node in all_nodes(proto.graph.node):
        if node.domain == "ai.onnx":
            node.domain = ""
        if not node.domain and onnx.defs.has(node.op_type, opsets.get("", 0)) and not subgraphs(node):
            if onnx.defs.get_schema(node.op_type, opsets[""]).deprecated:  # the checker refuses what files still hold
                continue
            try:
                onnx.checker.check_node(node, context)
            except onnx.checker.ValidationError as error:
                detail = " ".join(str(error).split())
                raise ModelError(
                    f"The {node.op_type} node that yields {list(node.output)} is invalid: {detail}"
                ) from None


def describe_roles(document: Document) -> str:
    """The metadata that `_read_roles` reads. docs/models.md describes the format."""
    aliases = {name: role.aliases for name, role in document.roles.items() if role.aliases}
    return json.dumps({"version": METADATA_VERSION, "parameters": document.parameter_names, "aliases": aliases})


def _read_roles(document: Document) -> None:
    try:
        stored = json.loads(metadata_of(document.skeleton)[METADATA_KEY])
        if stored["version"] > METADATA_VERSION:
            raise ModelError(f"The model's {METADATA_KEY} metadata has version {stored['version']}. Upgrade Benday.")
        parameters, aliases = set(stored["parameters"]), stored["aliases"]
        for name in document.arrays:
            reason = f"the file's metadata {'lists' if name in parameters else 'does not list'} it"
            document.roles[name] = Role(name in parameters, reason, tuple(map(str, aliases.get(name, ()))))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"The model's {METADATA_KEY} metadata is damaged ({error!r}). Delete that entry.") from error
    if lost := parameters - set(document.arrays):
        document.cautions.append(
            f"The metadata lists {len(lost)} parameters that the file no longer has, such as {min(map(str, lost))}. "
            f"If another tool has renamed them, delete the {METADATA_KEY} entry."
        )
