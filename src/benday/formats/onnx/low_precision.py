"""Weights that an ONNX file stores in 16 bits. Each is cast to float32 first, so the graph computes as it did."""

from collections.abc import Collection

import onnx
from onnx import helper

from benday.base.errors import ModelError
from benday.base.names import fresh_name
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.protos import numpy_dtype, replace_all
from benday.formats.onnx.records import read_record, remove_record, trusting, write_record
from benday.ir.types import BFLOAT16, FLOAT16, DType

KEY, VERSION = "benday.low_precision", 1
FIRST_OPSET_WITH_BFLOAT16 = 13


def declared_types(onnx_graph: OnnxGraph) -> dict[str, DType]:
    """Return the type that each initializer has in the file. A trainer's graph has no arrays to ask."""
    types = {tensor.name: numpy_dtype(tensor.data_type) for tensor in onnx_graph.graph.initializer}
    return {name: dtype for name, dtype in types.items() if dtype is not None}


def store_in_low_precision(onnx_graph: OnnxGraph, names: Collection[str], dtype: DType) -> dict[str, str]:
    """Give those initializers that type and new names, with a Cast to each old name. Return the old names by the new.

    The graph is then only good for writing, since its arrays are not changed.
    """
    if dtype == BFLOAT16 and (onnx_graph.opset or 0) < FIRST_OPSET_WITH_BFLOAT16:
        raise ModelError(f"The model has opset {onnx_graph.opset}, which has no bfloat16. Write float16.")
    graph, taken, old_names = onnx_graph.graph, onnx_graph.all_tensor_names, {}
    for tensor in graph.initializer:
        if tensor.name in names:
            stored_name = fresh_name(f"{tensor.name}.{dtype.name}", taken)
            old_names[stored_name] = tensor.name
            tensor.name, tensor.data_type = stored_name, helper.np_dtype_to_tensor_dtype(dtype)
    casts = [helper.make_node("Cast", [new], [old], to=onnx.TensorProto.FLOAT) for new, old in old_names.items()]
    replace_all(graph.node, [*casts, *graph.node])
    replace_all(graph.input, (info for info in graph.input if info.name not in names))
    onnx_graph.skeleton.ir_version = max(onnx_graph.skeleton.ir_version, 4)  # before that, each had to be an input
    write_record(onnx_graph, KEY, VERSION, {"weights": old_names})
    return old_names


def fold_widening_casts(onnx_graph: OnnxGraph) -> None:
    """Undo `store_in_low_precision` in a graph that has just been read. Its weights are then float32 to the model."""
    if not (record := read_record(onnx_graph, KEY, VERSION)):
        return
    graph, arrays = onnx_graph.graph, onnx_graph.arrays
    with trusting(KEY):
        recorded = {(stored, name) for stored, name in record["weights"].items()}
    casts = {
        node.input[0]: node.output[0]
        for node in graph.node
        if node.op_type == "Cast" and (node.input[0], node.output[0]) in recorded  # another tool may have changed it
    }
    casts = {stored: name for stored, name in casts.items() if stored in arrays}
    casts = {stored: name for stored, name in casts.items() if arrays[stored].dtype in (FLOAT16, BFLOAT16)}
    widened = frozenset(casts.values())
    replace_all(graph.node, (node for node in graph.node if widened.isdisjoint(node.output)))
    for tensor in graph.initializer:
        if tensor.name in casts:
            tensor.name, tensor.data_type = casts[tensor.name], onnx.TensorProto.FLOAT
    onnx_graph.arrays = {casts.get(name, name): array for name, array in arrays.items()}
    onnx_graph.low_precision_names = widened
    remove_record(onnx_graph, KEY)
