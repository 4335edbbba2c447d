"""Writes users' ops as ONNX functions, so that any runtime can run the file."""

import onnx
from onnx import helper

from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.inference import body_of, infer_types
from benday.formats.onnx.own_ops import HAS_GRADIENT, own_op_of
from benday.formats.onnx.protos import all_nodes, opsets_of

#: The first versions of ONNX's format with functions, and with several of one name.
WITH_FUNCTIONS, WITH_OVERLOADS = 8, 10


def uses_own_ops(onnx_graph: OnnxGraph) -> bool:
    return any(map(own_op_of, all_nodes(onnx_graph.graph.node)))


def with_functions(onnx_graph: OnnxGraph) -> OnnxGraph:
    """Return a copy of the graph with a function for each user's op, ready to write.

    Attributes and types are fixed in a body, so calls that differ get overloads.
    """
    onnx_graph = onnx_graph.copy()
    _add_functions(onnx_graph, onnx_graph.skeleton)
    return onnx_graph


def _add_functions(onnx_graph: OnnxGraph, model: onnx.ModelProto) -> None:
    types = infer_types(onnx_graph) if uses_own_ops(onnx_graph) else {}
    for node in all_nodes(onnx_graph.graph.node):
        if op := own_op_of(node):
            body = body_of(op, node, types, onnx_graph.opset)
            _add_functions(OnnxGraph(body.model, {}), model)
            inputs = [name or f"absent_{position}" for position, name in enumerate(body.inputs)]
            function = helper.make_function(
                op.domain,
                op.name,
                inputs,
                body.results[: len(node.output)],
                body.model.graph.node,
                body.model.opset_import,
                [attribute.name for attribute in node.attribute],
                doc_string=HAS_GRADIENT if op.gradient else None,
            )
            _call(node, function, model)


def _call(node: onnx.NodeProto, function: onnx.FunctionProto, model: onnx.ModelProto) -> None:
    namesakes = [other for other in model.functions if (other.domain, other.name) == (function.domain, function.name)]
    for number in range(len(namesakes) + 1):
        if number:
            node.overload = function.overload = str(number)
        if number == len(namesakes):
            model.functions.append(function)
        elif function == namesakes[number]:
            break
    model.ir_version = max(model.ir_version, WITH_OVERLOADS if node.overload else WITH_FUNCTIONS)
    if function.domain not in opsets_of(model):
        model.opset_import.append(helper.make_opsetid(function.domain, 1))
