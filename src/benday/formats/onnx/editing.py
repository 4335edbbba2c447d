"""Changes to a document's nodes and outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx
from onnx import helper

from benday.formats.onnx.document import Document
from benday.formats.onnx.nodes import NewNode, proto_of
from benday.formats.onnx.protos import all_graphs, read_names, rename_tensor, replace_all, subgraphs
from benday.ir.network import Signature


def prepend_nodes(document: Document, nodes: Iterable[NewNode]) -> None:
    replace_all(document.graph.node, [*map(proto_of, nodes), *document.graph.node])


def insert_nodes(document: Document, followers: Mapping[str, Sequence[NewNode]]) -> None:
    """Put each list of nodes behind the node whose first output is its key, in whichever graph that is."""
    for graph in reversed(all_graphs(document.graph)):
        groups = ((node, *map(proto_of, followers.get("".join(node.output[:1]), ()))) for node in graph.node)
        replace_all(graph.node, (each for group in groups for each in group))


def remove_producers(document: Document, names: Collection[str]) -> None:
    replace_all(document.graph.node, (node for node in document.graph.node if set(node.output).isdisjoint(names)))


def rename(document: Document, old: str, new: str) -> None:
    rename_tensor(document.graph, old, new)


def set_only_output(document: Document, name: str, signature: Signature | None = None) -> None:
    info = onnx.ValueInfoProto(name=name)
    if signature and signature.dtype:
        info = helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(signature.dtype), signature.shape)
    replace_all(document.graph.output, [info])


def switch_to_inference(document: Document) -> None:
    """Turn dropout off, and have batch normalization use its running statistics."""
    _switch_to_inference(document.graph)


def _switch_to_inference(graph: onnx.GraphProto) -> None:
    read = {*(info.name for info in graph.output), *(name for node in graph.node for name in read_names(node))}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for subgraph in subgraphs(node):
            _switch_to_inference(subgraph)
        if node.op_type == "Dropout":
            del node.input[2:]
        elif node.op_type == "BatchNormalization":
            statistics = zip(node.output[1:], [*node.input[3:5]] * 2, strict=False)
            nodes += [helper.make_node("Identity", [source], [name]) for name, source in statistics if name in read]
            del node.output[1:]
            replace_all(node.attribute, (each for each in node.attribute if each.name != "training_mode"))
    replace_all(graph.node, nodes)
