"""From a file, bytes or a protobuf message to an `OnnxGraph`."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike
from benday.base.mapped import MappedFile, can_map_another
from benday.base.names import fresh_name
from benday.formats.hub import Repository, is_on_hub
from benday.formats.onnx.functions import check_extent, inline_local_functions
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.low_precision import fold_widening_casts
from benday.formats.onnx.protos import (
    all_graphs,
    all_nodes,
    opsets_of,
    rename_tensor,
    sort_nodes,
    subgraphs,
    tensor_names,
)
from benday.formats.onnx.tensors import Origin, read_tensor
from benday.formats.onnx.wire import read_model
from benday.ir.arrays import read_only
from benday.ir.types import Array, is_float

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

#: The weights inside a file of this size are left there, so that a model and its trainer do not each hold them.
SMALLEST_MAPPED_MODEL = 32 << 20

Source = PathLike | bytes | onnx.ModelProto


def read_graph(source: Source) -> OnnxGraph:
    """Read and check an ONNX model. The initializers of the result have no roles yet."""
    proto, contents, origin = _parse(source)
    _check_text(proto)
    check_extent(proto)
    lost_gradients = inline_local_functions(proto)
    _check_opset(proto)
    arrays = {}
    for tensor, content in zip(proto.graph.initializer, contents, strict=True):
        if tensor.name in arrays:
            raise ModelError(f"The model has two initializers named {tensor.name!r}. Rename one.")
        arrays[tensor.name] = read_only(read_tensor(tensor, origin, content))
        for name in DATA_FIELDS:
            tensor.ClearField(name)
    for tensor in _embedded_tensors(proto):
        array = read_tensor(tensor, origin)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    # Clearing a field frees nothing; parsing again lets go of the file's bytes.
    onnx_graph = OnnxGraph(
        onnx.ModelProto.FromString(proto.SerializeToString()), arrays, origin.path if origin else None
    )
    del proto, contents
    onnx_graph.lost_gradients = tuple(
        f"The op {name!r} had a gradient of its own, which stays in Python. To train with it, call define_op before "
        "loading the model, or give its file to --plugin."
        for name in lost_gradients
    )
    sort_nodes(onnx_graph.graph)
    _check_nodes(onnx_graph.skeleton)
    _lift_inner_weights(onnx_graph)
    fold_widening_casts(onnx_graph)
    return onnx_graph


def _lift_inner_weights(onnx_graph: OnnxGraph) -> None:
    """Move each weight that only a branch or a loop's body holds into the main graph, so that it can train."""
    definitions = Counter(name for graph in all_graphs(onnx_graph.graph) for name in tensor_names(graph))
    taken = set(definitions)
    for graph in all_graphs(onnx_graph.graph)[1:]:
        given = {info.name for info in (*graph.input, *graph.output)}
        for tensor in list(graph.initializer):
            if tensor.dims and tensor.name not in given and is_float((array := read_tensor(tensor, None)).dtype):
                name = tensor.name if definitions[tensor.name] == 1 else fresh_name(tensor.name, taken)
                rename_tensor(graph, tensor.name, name)
                graph.initializer.remove(tensor)
                onnx_graph.add_initializer(name, array)


def _origin_of(source: PathLike) -> Origin:
    if not is_on_hub(source):
        return Origin(Path(source).absolute())
    repository = Repository(str(source))
    file = PurePosixPath(repository.model_file())
    repository.fetch_files_beside(file.parent)
    return Origin(repository.fetch(str(file)), cache(lambda name: repository.fetch(str(file.parent / name))))


def _parse(source: Source) -> tuple[onnx.ModelProto, Sequence[Array | None], Origin | None]:
    """Return the model, the raw data of each initializer if that has been taken out, and where it is from."""
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return proto, [None] * len(proto.graph.initializer), None
    if isinstance(source, bytes | bytearray | memoryview):
        subject, origin = "The data", None
    elif isinstance(source, str) or hasattr(source, "__fspath__"):
        subject, origin = f"The file {str(source)!r}", _origin_of(source)
    else:
        raise InputError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    try:
        with origin.path.open("rb") if origin else io.BytesIO(source) as file:  # type: ignore[arg-type]
            size = file.seek(0, io.SEEK_END)
            is_mapped = size >= SMALLEST_MAPPED_MODEL and can_map_another()
            mapped = MappedFile.of(origin.path, is_transient=True) if origin and is_mapped else None
            try:
                proto, contents = read_model(mapped or file)
            except (DecodeError, ValueError, LookupError):
                proto, contents = onnx.ModelProto(), []
    except (OSError, ValueError) as error:
        raise ModelError(f"{subject} cannot be read ({error}). Check the path.") from error
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError(
            f"{subject} ({size:,} bytes) is truncated or is not an ONNX model. Download or export it again."
        )
    return proto, contents, origin


def _check_text(proto: onnx.ModelProto) -> None:
    """Raise if a name in the model is damaged, which protobuf shows by handing it over as bytes."""
    pending: list[Message] = [proto]
    for message in pending:
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                pending += [value] if isinstance(value, Message) else value
            elif field.type == field.TYPE_STRING and field.name != "doc_string":
                texts = [value] if isinstance(value, str | bytes) else value
                if not all(isinstance(text, str) for text in texts):
                    raise ModelError(f"A {field.name} in the model is not text: {value!r:.80}. Export it again.")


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
    """Yield the tensors in attributes and subgraphs, which stay in the skeleton."""
    for node in all_nodes(proto.graph.node):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _check_nodes(proto: onnx.ModelProto) -> None:
    """Check counts of inputs and types of attributes against ONNX's schemas. Unknown ops are the importer's to list."""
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
