"""Changes to an ONNX model's nodes and outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx
from onnx import helper

from benday.base.names import fresh_name
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.nodes import NewNode, proto_of
from benday.formats.onnx.protos import (
    all_graphs,
    attribute_value,
    domain_of,
    read_names,
    rename_tensor,
    replace_all,
    subgraphs,
)
from benday.formats.onnx.training_marks import remove_mark
from benday.ir.network import Signature


def prepend_nodes(onnx_graph: OnnxGraph, nodes: Iterable[NewNode]) -> None:
    replace_all(onnx_graph.graph.node, [*map(proto_of, nodes), *onnx_graph.graph.node])


def insert_nodes(onnx_graph: OnnxGraph, followers: Mapping[str, Sequence[NewNode]]) -> None:
    """Put each list of nodes behind the node whose first output is its key, in whichever graph that is."""
    for graph in reversed(all_graphs(onnx_graph.graph)):
        groups = ((node, *map(proto_of, followers.get("".join(node.output[:1]), ()))) for node in graph.node)
        replace_all(graph.node, (member for group in groups for member in group))


def replace_nodes(onnx_graph: OnnxGraph, replacements: Mapping[tuple[str, ...], Sequence[NewNode]]) -> None:
    """Put each list of nodes in the place of the main graph's node whose outputs are its key."""
    groups = ((node, replacements.get(tuple(node.output))) for node in onnx_graph.graph.node)
    replace_all(onnx_graph.graph.node, (node for old, new in groups for node in (map(proto_of, new) if new else [old])))


def has_broadcasting(onnx_graph: OnnxGraph) -> bool:
    """Return whether the opset broadcasts (7 or later), so that arithmetic can be added.

    An older file with no standard op but Identity is first given such an opset.
    """
    if (onnx_graph.opset or 0) < 7 and all(node.domain or node.op_type == "Identity" for node in onnx_graph.all_nodes):
        others = [opset for opset in onnx_graph.skeleton.opset_import if domain_of(opset)]
        replace_all(onnx_graph.skeleton.opset_import, [*others, helper.make_opsetid("", 9)])
    return (onnx_graph.opset or 0) >= 7


def import_domain(onnx_graph: OnnxGraph, domain: str) -> None:
    if all(opset.domain != domain for opset in onnx_graph.skeleton.opset_import):
        onnx_graph.skeleton.opset_import.append(helper.make_opsetid(domain, 1))


def remove_producers(onnx_graph: OnnxGraph, names: Collection[str]) -> None:
    replace_all(onnx_graph.graph.node, (node for node in onnx_graph.graph.node if set(node.output).isdisjoint(names)))


def rename(onnx_graph: OnnxGraph, old: str, new: str) -> None:
    rename_tensor(onnx_graph.graph, old, new)


def _value_info(name: str, signature: Signature | None) -> onnx.ValueInfoProto:
    if not signature or not signature.dtype:
        return onnx.ValueInfoProto(name=name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(signature.dtype), signature.shape)


def set_inputs(onnx_graph: OnnxGraph, signatures: Mapping[str, Signature]) -> None:
    replace_all(onnx_graph.graph.input, (_value_info(name, signature) for name, signature in signatures.items()))


def set_outputs(onnx_graph: OnnxGraph, signatures: Mapping[str, Signature | None]) -> None:
    replace_all(onnx_graph.graph.output, (_value_info(name, signature) for name, signature in signatures.items()))


def split_fused_gemms(onnx_graph: OnnxGraph) -> None:
    """Split each FusedGemm into a Gemm and its activation, so that an adapter or a loss can get between them."""
    fused, taken = {}, onnx_graph.all_tensor_names
    for node in onnx_graph.graph.node:
        given = (
            {attribute.name: attribute_value(attribute) for attribute in node.attribute}
            if node.op_type == "FusedGemm"
            else {}
        )
        if onnx.defs.has(activation := given.get("activation", ""), onnx_graph.opset or 0):
            own = {key: value for key, value in given.items() if not key.startswith("activation")}
            known = onnx.defs.get_schema(activation, onnx_graph.opset or 0).attributes
            others = {key: given[f"activation_{key}"] for key in known if f"activation_{key}" in given}
            product = fresh_name(f"{node.output[0]}/Gemm", taken)
            fused[tuple(node.output)] = [
                NewNode("Gemm", list(node.input), product, attributes=own, name=node.name),
                NewNode(activation, [product], node.output[0], attributes=others),
            ]
    if fused:
        replace_nodes(onnx_graph, fused)


def settle_dimension(onnx_graph: OnnxGraph, symbol: str, extent: int) -> None:
    for info in (*onnx_graph.graph.input, *onnx_graph.graph.output, *onnx_graph.graph.value_info):
        for dimension in (dimension for dimension in info.type.tensor_type.shape.dim if dimension.dim_param == symbol):
            dimension.dim_value = extent


def switch_to_inference(onnx_graph: OnnxGraph) -> None:
    """Turn dropout off, and have batch normalization use its running statistics."""
    _switch_to_inference(onnx_graph.graph)


def _switch_to_inference(graph: onnx.GraphProto) -> None:
    read = {*(info.name for info in graph.output), *(name for node in graph.node for name in read_names(node))}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        remove_mark(node)
        for subgraph in subgraphs(node):
            _switch_to_inference(subgraph)
        if node.op_type == "Dropout":
            del node.input[2:]
        elif node.op_type == "BatchNormalization":
            statistics = zip(node.output[1:], [*node.input[3:5]] * 2, strict=False)
            nodes += [helper.make_node("Identity", [source], [name]) for name, source in statistics if name in read]
            del node.output[1:]
            replace_all(
                node.attribute, (attribute for attribute in node.attribute if attribute.name != "training_mode")
            )
    replace_all(graph.node, nodes)
