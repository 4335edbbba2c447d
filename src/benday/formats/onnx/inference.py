"""The types of an ONNX model's tensors, as far as they are known without a batch."""

from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper

from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.own_ops import Body, OwnOp, own_op_of
from benday.formats.onnx.protos import all_graphs, attribute_value, replace_all, signature_of
from benday.ir.types import Array, Type

#: Shape inference reads the values of initializers up to this size, which may hold shapes.
SHAPE_SIZED = 64
INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)

Types = dict[str, onnx.TypeProto]


def type_proto(type: Type) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype), type.shape)


def small_arrays(onnx_graph: OnnxGraph) -> dict[str, Array]:
    small = (name for name, array in onnx_graph.arrays.items() if array.size <= SHAPE_SIZED)
    return {name: onnx_graph.arrays[name].astype(onnx_graph.type_of(name).dtype) for name in small}


def body_of(op: OwnOp, node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], opset: int | None) -> Body:
    operands = [signature_of(onnx.ValueInfoProto(type=types.get(name))) if name else None for name in node.input]
    return op.forward(opset, operands, {attribute.name: attribute_value(attribute) for attribute in node.attribute})


def result_types(body: Body, node: onnx.NodeProto) -> Types:
    known = {info.name: info.type for info in body.model.graph.output if info.type.tensor_type.elem_type}
    return {name: known[result] for name, result in zip(node.output, body.results, strict=False) if result in known}


def infer_types(onnx_graph: OnnxGraph) -> Types:
    """Return the type of each tensor that ONNX's shape inference can find.

    That stops at each of a user's ops, so it goes on in rounds from what their functions yield.
    """
    proto = onnx_graph.copy().skeleton
    declared = {info.name for info in proto.graph.input}
    small = small_arrays(onnx_graph)
    replace_all(proto.graph.initializer, (numpy_helper.from_array(array, name) for name, array in small.items()))
    stored = {name: type_proto(onnx_graph.type_of(name)) for name in onnx_graph.arrays}
    proto.graph.input.extend(
        helper.make_value_info(name, tensor_type) for name, tensor_type in stored.items() if name not in declared
    )
    nodes = ((graph, node, own_op_of(node)) for graph in all_graphs(proto.graph) for node in graph.node)
    waiting = [(graph, node, op) for graph, node, op in nodes if op]
    while True:
        try:
            graphs = all_graphs(onnx.shape_inference.infer_shapes(proto, data_prop=True).graph)
        except INFERENCE_ERRORS:
            graphs = all_graphs(proto.graph)  # the importer will say what is wrong, with real shapes
        infos = (info for graph in reversed(graphs) for info in (*graph.value_info, *graph.input, *graph.output))
        types = {info.name: info.type for info in infos if info.type.tensor_type.elem_type} | stored
        ready = [call for call in waiting if all(name in types for name in filter(None, call[1].input))]
        if not ready:
            return types
        for graph, node, op in ready:
            found = result_types(body_of(op, node, types, onnx_graph.opset), node)
            graph.value_info.extend(helper.make_value_info(name, tensor_type) for name, tensor_type in found.items())
        waiting = [call for call in waiting if not any(call is other for other in ready)]
